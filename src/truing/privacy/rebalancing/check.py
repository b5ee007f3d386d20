"""The utility check of `rebalance`: a classifier's scores on held-out real rows, before and after."""

from collections.abc import Iterator
from dataclasses import dataclass

from truing.core.evidence import Evidence, Row, Trial
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.data.tables import Table
from truing.privacy.rebalancing.artefact import ClassWeights
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.classifier_metrics import ClassifierMetrics, HeldOut
from truing.privacy.rebalancing.settings import Classifier
from truing.privacy.rebalancing.split import Split

_TABLE = "classifier"
_MIN_RARE_PEOPLE = 5
_NOISY = "Too little survived the noise. Release fewer columns, narrow their bounds, or raise --epsilon."
_NO_GAIN = "Train without these weights. Their threshold was tuned on too few rare rows to carry over."


@dataclass(frozen=True)
class _Item:
    id: str
    row: int


class ClassifierCheckImpl(CheckImpl):
    def __init__(self, settings: Classifier, scope: Scope) -> None:
        self._split: Split = settings.split
        rows, available = self._split.held_out[: scope.limit], len(self._split.held_out)
        if len(rows) < available:
            scope.note(f"Used {len(rows):,} of the {available:,} held-out rows (as --limit asks).")
        self._held_out = HeldOut(rows, self._split.classes[1:], scope.seed)

    def admit(self, table: Table) -> dict[str, Work]:
        return {}

    def measure(self, subject: Table | ClassWeights, evidence: Evidence) -> None:
        split, weighted = self._split, subject if isinstance(subject, ClassWeights) else None
        release = subject if isinstance(subject, Table) and subject is not split.table else None
        training = split.cells(split.training) if release is None else release.frame

        def score(batch: list[_Item]) -> Iterator[Row]:
            test = split.table.frame.loc[[item.row for item in batch]]
            scores = class_probabilities(split, training, test, weighted.weights if weighted else None)
            chosen = weighted.predict(scores, split.classes) if weighted else scores.idxmax(axis="columns")
            for name, row in zip(chosen, scores.to_dict("records"), strict=True):
                yield {"scores": row, "predicted": str(name), "is_tuned": bool(weighted)}

        items = [_Item(id, row) for row, id in self._held_out.rows["id"].items()]
        evidence.collect(_TABLE, items, score, batch_size=max(1, len(items)), label="held-out rows")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        held_out, people = self._held_out, self._held_out.rare_people
        is_enough = people >= _MIN_RARE_PEOPLE
        if not is_enough:
            card.doubt(
                f"the held-out rows hold {count(people, 'person', 'people')} of the rare classes, too few to score on",
                f"Give it more rows: it takes {_MIN_RARE_PEOPLE} held-out ones of the rare classes.",
            )
        if not people:
            return ""
        stored = trial.evidence.rows(_TABLE)
        after, before = (
            held_out.evaluate(stored),
            held_out.evaluate(trial.before.rows(_TABLE)) if trial.before else None,
        )
        is_tuned = next(iter(stored.values()))["is_tuned"]
        for id, row in after.rare_rows.iterrows():
            card.item(str(id), {"roc_auc": row["roc_auc"], "recall": row["recall"]})
        chance = held_out.pr_auc_by_chance
        pr_auc = card.add("pr_auc", held_out.estimate(after.pr_auc), control=chance)
        recall, f1 = card.add("recall", after.mean("recall")), card.add("f1", held_out.estimate(after.f1))
        rows = f"{count(len(held_out.rows), 'held-out row')}, {held_out.is_rare.sum():,} of them rare"
        if before is None:
            card.add("roc_auc", after.mean("roc_auc"), control=0.5, judged=False)
            return f"trained on the real rows, a classifier has a PR-AUC of {pr_auc.value:.2f} on {rows}"
        compared = f"PR-AUC is {pr_auc.value:.2f} (before: {before.pr_auc[0]:.2f}, by chance: {chance:.2f})"
        self._evaluate_ranking(after, before, card, compared, is_judged=is_enough and not is_tuned)
        card.add("pr_auc_change", held_out.estimate(after.pr_auc - before.pr_auc))
        decisions = f"F1 is {f1.value:.2f} (before: {before.f1[0]:.2f})"
        change = held_out.estimate(after.f1 - before.f1)
        says = f"{compared}, and {decisions}, a change of {change.value:+.2f}"
        card.add("f1_change", change, says=says, advice=_NO_GAIN, judged=is_enough and is_tuned)
        if not is_tuned:
            return f"trained on the release, a classifier's {compared} on {rows}"
        found, found_before = (number(value, "share") for value in (recall.value, before.mean("recall").value))
        return f"with the weights, {found} of rare rows are found (before: {found_before}), {decisions} and {compared}"

    def _evaluate_ranking(
        self, after: ClassifierMetrics, before: ClassifierMetrics, card: Scorecard, compared: str, *, is_judged: bool
    ) -> None:
        """A classifier trained on the release must beat chance, provided that one trained on the real rows does."""
        limit, control = Classifier.metrics["roc_auc"].limit, before.mean("roc_auc").interval()
        if is_judged and not (limit and control and limit.holds(*control)):
            is_judged = False
            card.doubt(
                f"{compared}, but even the real rows do not clearly teach this classifier the rare classes",
                "Judge the release with a model of your own, or give it more rare rows.",
            )
        estimate = after.mean("roc_auc")
        says = f"trained on the release, a classifier's {compared}, and its ROC-AUC {estimate.value:.2f}"
        card.add("roc_auc", estimate, says=says, advice=_NOISY, control=0.5, judged=is_judged)
