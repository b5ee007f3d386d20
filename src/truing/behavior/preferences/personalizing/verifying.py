"""Verifying what the first two stages make: a file of chains, and a critic on held-out steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from truing.behavior.preferences.critiques import Critique
from truing.behavior.preferences.pairs import Pair, read_pairs
from truing.behavior.preferences.personalizing import showing
from truing.behavior.preferences.personalizing.critic import Case, Rubric
from truing.behavior.preferences.personalizing.lessons import best_chain, labelled_steps
from truing.behavior.preferences.settings import Chains, ChainsLoader, Critiques
from truing.core import stats
from truing.core.evidence import Evidence, Row, Trial
from truing.core.fingerprints import fingerprint
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Capability, Work
from truing.core.wording import count, number
from truing.models.replies import ChatModel

_CLEAR_GAP = 0.1  # A teacher's scores that are closer than this hold no ranking.
_ADVICE = "Train for more --critic-steps, on more pairs, or start from a stronger --critic."


def rivals(labels: Mapping[Case, Critique]) -> Iterator[tuple[Case, Case]]:
    """Two steps that follow the same ones, the clearly better first."""
    siblings = defaultdict(list)
    for case, critique in labels.items():
        siblings[case.preference, case.question, case.steps[:-1]].append((critique.score or 0.0, case))
    for scored in siblings.values():
        for (high, better), (low, worse) in combinations(sorted(scored, key=lambda one: -one[0]), 2):
            if round(high - low, 6) >= _CLEAR_GAP:
                yield better, worse


@dataclass(frozen=True)
class Examiner:
    """Puts the steps of held-out pairs to a critic. The pairs come late, since a teacher may still be writing them."""

    rubric: Rubric
    pairs: Callable[[Path], Sequence[Pair]]
    """From the folder that holds the run's artefact."""

    def measure(self, critic: ChatModel, evidence: Evidence, folder: Path) -> None:
        def critiques(cases: list[Case]) -> Iterator[Row]:
            return map(asdict, self.rubric.apply(critic, cases))

        cases = list(labelled_steps(self.pairs(folder)))
        evidence.collect("critiques", cases, critiques, batch_size=critic.batch_size, label="examining the critic")

    def record(self, evidence: Evidence, folder: Path, card: Scorecard) -> str:
        """A tie counts half, and a score that cannot be read counts as a wrong ranking."""
        rows, pairs = evidence.rows("critiques"), self.pairs(folder)
        tallies: dict[str, list[list[float]]] = {"parse_rate": [], "pairwise_accuracy": []}
        for pair in pairs:
            labels = labelled_steps([pair])
            scores = {case: rows[case.id]["score"] for case in labels if case.id in rows}
            ranked = [(scores[one], scores[other]) for one, other in rivals(labels) if {one, other} <= scores.keys()]
            tallies["parse_rate"].append([score is not None for score in scores.values()])
            tallies["pairwise_accuracy"].append([0 if None in two else stats.auc(two[:1], two[1:]) for two in ranked])
            card.item(pair.id, {name: sum(own[-1]) / len(own[-1]) for name, own in tallies.items() if own[-1]})
        for name, groups in tallies.items():
            rate = stats.clustered_rate(list(map(sum, groups)), list(map(len, groups)))
            card.add(name, rate, advice=_ADVICE, control=0.5 if name == "pairwise_accuracy" else None)
        if not rows:
            return "no held-out step has a critique to examine the critic on"
        card.tabulate(showing.critic_table(labelled_steps(pairs), rows))
        parsed, right = card.metrics.values()
        return (
            f"on {count(parsed.n, 'held-out step')}, {number(parsed.value, 'share')} of the critic's scores could be "
            f"read, and it ranked {number(right.value, 'share')} of {count(right.n, 'pair')} of rivals rightly"
        )


class CritiquesExamination:
    def __init__(self, settings: Critiques, _: Scope) -> None:
        self._examiner: Examiner = settings.examiner

    def admit(self, _: Any) -> dict[str, Work]:
        return {}

    def measure(self, critic: ChatModel, evidence: Evidence) -> None:
        self._examiner.measure(critic, evidence, evidence.run_folder)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return self._examiner.record(trial.evidence, trial.evidence.run_folder, card)


class ChainFile:
    """Pairs and their chains, as the subject that the chains stage leaves."""

    kind = "chains"
    capabilities: frozenset[Capability] = frozenset()

    def __init__(self, name: str, pairs: Sequence[Pair]) -> None:
        self.name, self.pairs = name, pairs

    def fingerprint(self) -> str:
        return fingerprint(self.pairs)

    def describe(self) -> dict[str, Any]:
        return {"pairs": len(self.pairs)}

    def seconds(self, work: Work) -> float:
        return 0.0

    def release(self) -> None:
        """It holds no weights."""


def load_chains(_: ChainsLoader, path: Path) -> ChainFile:
    return ChainFile(str(path), read_pairs(path))


class ChainsExamination:
    def __init__(self, settings: Chains, scope: Scope) -> None:
        """The file brings all that is measured."""

    def admit(self, _: Any) -> dict[str, Work]:
        return {}

    def measure(self, file: ChainFile, evidence: Evidence) -> None:
        def rows(pairs: list[Pair]) -> Iterator[Row]:
            for pair in pairs:
                is_contrasted = any(rivals(labelled_steps([pair])))
                yield {"covered_rate": best_chain(pair) is not None, "contrasted_rate": is_contrasted}

        evidence.collect("chains", file.pairs, rows, batch_size=len(file.pairs))

    def judge(self, trial: Trial, card: Scorecard) -> str:
        rows = trial.evidence.rows("chains")
        for id, row in rows.items():
            card.item(id, {name: row[name] for name in Chains.metrics})
        for name in Chains.metrics:
            share = sum(row[name] for row in rows.values()) / len(rows)
            card.add(name, stats.census(share, len(rows)), advice="Read the chains, and try a stronger --teacher.")
        if not card.metrics["contrasted_rate"].value:
            card.fail("no step scores above a rival, so a critic could learn no ranking", "Try another --teacher.")
        return f"{number(card.metrics['covered_rate'].value, 'share')} of {count(len(rows), 'pair')} have a good chain"
