"""Verifying the critic stage: the critic's scores on the steps of held-out pairs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization import figures
from truing.behavior.preferences.personalization.critic import Rubric, StepInput
from truing.behavior.preferences.personalization.settings import Critiques
from truing.behavior.preferences.personalization.sft import labelled_steps, ranked_pairs
from truing.core import stats
from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.models.text.replies import ChatModel

_ADVICE = "Train for more --critic-steps, on more pairs, or start from a stronger --critic."


@dataclass(frozen=True)
class CriticEvaluator:
    """Evaluates a critic on held-out pairs. They are read lazily, since a teacher may still be writing them."""

    rubric: Rubric
    pairs: Callable[[Path], Sequence[Pair]]
    """From the folder that holds the run's artefact."""

    def measure(self, critic: ChatModel, evidence: Evidence, folder: Path) -> None:
        def critiques(cases: list[StepInput]) -> Iterator[Row]:
            return map(asdict, self.rubric.apply(critic, cases, expected=True))

        cases = list(labelled_steps(self.pairs(folder)))
        evidence.collect("critiques", cases, critiques, batch_size=critic.batch_size, label="examining the critic")

    def evaluate(self, evidence: Evidence, folder: Path, card: Scorecard) -> str:
        """A tie counts half, and a score that cannot be read counts as a wrong ranking."""
        rows, pairs = evidence.rows("critiques"), self.pairs(folder)
        tallies: dict[str, list[list[float]]] = {"parse_rate": [], "pairwise_accuracy": []}
        for pair in pairs:
            labels = labelled_steps([pair])
            scores = {case: rows[case.id]["score"] for case in labels if case.id in rows}
            ranked = [
                (scores[one], scores[other]) for one, other in ranked_pairs(labels) if {one, other} <= scores.keys()
            ]
            tallies["parse_rate"].append([score is not None for score in scores.values()])
            tallies["pairwise_accuracy"].append([0 if None in two else stats.auc(two[:1], two[1:]) for two in ranked])
            card.item(pair.id, {name: sum(own[-1]) / len(own[-1]) for name, own in tallies.items() if own[-1]})
        for name, groups in tallies.items():
            rate = stats.clustered_rate(list(map(sum, groups)), list(map(len, groups)))
            card.add(name, rate, advice=_ADVICE, control=0.5 if name == "pairwise_accuracy" else None)
        if not rows:
            return "no held-out step has a critique to examine the critic on"
        card.add_table(figures.critic_table(labelled_steps(pairs), rows))
        parsed, right = card.metrics.values()
        return (
            f"on {count(parsed.n, 'held-out step')}, {number(parsed.value, 'share')} of the critic's scores could be "
            f"read, and it ranked {number(right.value, 'share')} of {count(right.n, 'pair')} of rivals rightly"
        )


class CritiquesCheckImpl(CheckImpl):
    def __init__(self, settings: Critiques, _: Scope) -> None:
        self._evaluator: CriticEvaluator = settings.examiner

    def admit(self, _: Any) -> dict[str, Work]:
        return {}

    def measure(self, critic: ChatModel, evidence: Evidence) -> None:
        self._evaluator.measure(critic, evidence, evidence.run_folder)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return self._evaluator.evaluate(trial.evidence, trial.evidence.run_folder, card)
