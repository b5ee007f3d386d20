"""What the stages of a run have to report."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.personalization import figures
from truing.behavior.preferences.personalization.critic import ScoreTally
from truing.behavior.preferences.personalization.sft import SftResult, best_chain
from truing.core import progress
from truing.core.evidence import Row
from truing.core.findings import Artefact, Picture, Quantity, Table
from truing.core.scorecard import Scorecard
from truing.core.wording import count, sentence
from truing.training.grpo import Curves


class StageReport:
    def __init__(self, stages: Sequence[str]) -> None:
        self._sentences: list[str] = []
        self._details: dict[str, Any] = {"stages": list(stages)}
        self._pictures: list[Picture] = []
        self._tables: list[Table] = []

    def add_search(self, grown: Sequence[Pair], tally: ScoreTally) -> None:
        good = sum(best_chain(pair) is not None for pair in grown)
        unread = f"; {tally.unread:,} of the steps had no readable score and went unused" if tally.unread else ""
        self._sentences.append(
            f"The teacher wrote {count(tally.asked, 'step')}, which gave {good:,} of {count(len(grown), 'pair')} "
            f"a good chain{unread}."
        )
        if tally.withheld:
            self._sentences.append(f"Its server withheld {count(tally.withheld, 'reply', 'replies')}.")
        counts = {"asked": tally.asked, "unread": tally.unread, "lost": tally.withheld}
        self._details["teacher"] = {"pairs": len(grown), **counts}

    def add_chains(self, pairs: Sequence[Pair]) -> None:
        if (table := figures.chains_table(pairs)).rows:
            self._tables.append(table)

    def add_sft(self, stage: str, row: str, result: SftResult) -> None:
        left_out = f", leaving out {result.too_long:,} as too long" if result.too_long else ""
        updates = count(len(result.losses), "update")
        self._sentences.append(f"The {stage} took {updates} on {count(result.rows, row)}{left_out}.")
        self._pictures.append(figures.loss_curve(f"Loss of the {stage}", result.losses))

    def add_critic_evaluation(self, clause: str, card: Scorecard) -> None:
        is_doubtful = card.metrics["pairwise_accuracy"].verdict != "pass"
        doubt = "it is not shown to rank better than chance"
        self._sentences.append(sentence([clause, doubt] if is_doubtful else [clause]))
        progress.say(self._sentences[-1])  # Now, while there is time to stop before it rewards anything.
        self._tables += card.finding(clause, check="critiques").tables
        fields = set(Quantity.model_fields)
        self._details["critic"] = {name: metric.model_dump(include=fields) for name, metric in card.metrics.items()}

    def add_alignment(self, curves: Curves, log: Sequence[Row]) -> None:
        totals = {name: sum(row[name] for row in log) for name in ("asked", "unread", "lost", "revised", "improved")}
        clauses = [f"alignment took {count(len(log), 'update')}, on {count(totals['asked'], 'score')}"]
        if totals["unread"]:
            clauses.append(f"{totals['unread']:,} could not be read and counted as 0")
        if totals["lost"]:
            clauses.append(f"the critic's server withheld {totals['lost']:,} of those")
        if totals["revised"]:
            clauses.append(f"{totals['improved']:,} of {count(totals['revised'], 'revision')} scored higher")
        self._sentences.append(sentence(clauses))
        # The trainer's own reward takes in the revisions that won, and is a mean over tokens or steps by --rewards.
        scores = [row["score"] for row in log]
        self._details["align"] = totals | asdict(curves) | {"score": scores}
        self._pictures += replace(curves, reward=scores).pictures()
        self._tables[:0] = figures.rollout_tables(log)

    def artefact(self, path: str, loader: str) -> Artefact:
        return Artefact(
            path=path,
            loader=loader,
            summary=" ".join(self._sentences),
            details=self._details,
            pictures=self._pictures,
            tables=self._tables,
        )
