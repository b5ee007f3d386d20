"""The check that `rebalance` brings along: a classifier's skill on held-out real rows, before and after."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from truing.core import stats
from truing.core.evidence import Evidence, Row, Trial
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count, number
from truing.data.tables import Table
from truing.privacy.rebalancing.classifier import class_probabilities
from truing.privacy.rebalancing.settings import Classifier
from truing.privacy.rebalancing.split import Split
from truing.privacy.rebalancing.weights import ClassWeights

_TABLE = "classifier"
_RESAMPLES = 400
_FEWEST_RARE_PEOPLE = 5
_NOISY = "Too little survived the noise. Release fewer columns, narrow their bounds, or raise --epsilon."
_NO_GAIN = "Train without these weights. Their threshold was tuned on too few rare rows to carry over."


@dataclass(frozen=True)
class _Item:
    id: str
    row: int


@dataclass(frozen=True)
class _Skill:
    """Each score on the held-out rows as they are, and then on each resample of them."""

    pr_auc: np.ndarray
    f1: np.ndarray
    rare_rows: pd.DataFrame
    """By item id: its `person`, its `recall`, and as `roc_auc` the share of other classes' rows ranked below it."""

    def mean(self, name: str) -> stats.Estimate:
        people = self.rare_rows.groupby("person")[name]
        if name == "recall" and len(people) == len(self.rare_rows):
            return stats.rate(self.rare_rows[name].tolist())
        return stats.ratio(people.sum().tolist(), people.size().tolist()).transformed(lambda x: min(max(x, 0), 1))


class ClassifierExamination:
    def __init__(self, settings: Classifier, scope: Scope) -> None:
        self._split: Split = settings.split
        self._seed = scope.seed
        self._rows = self._split.held_out[: scope.limit]
        if len(self._rows) < len(self._split.held_out):
            scope.note(
                f"Used {len(self._rows):,} of the {len(self._split.held_out):,} held-out rows (as --limit asks)."
            )
        self._truth = {name: (self._rows["class"] == name).to_numpy() for name in self._split.classes[1:]}
        self._truth = {name: is_member for name, is_member in self._truth.items() if 0 < is_member.mean() < 1}
        self._is_rare = self._rows["class"].isin(list(self._truth)).to_numpy()

    def admit(self, table: Table) -> dict[str, Work]:
        return {}

    def measure(self, subject: Table | ClassWeights, evidence: Evidence) -> None:
        split = self._split

        def scored(batch: list[_Item]) -> Iterator[Row]:
            asked = split.table.frame.loc[[item.row for item in batch]]
            weighted = subject if isinstance(subject, ClassWeights) else None
            is_release = isinstance(subject, Table) and subject is not split.table
            training = subject.frame if isinstance(subject, Table) and is_release else split.cells(split.training)
            scores = class_probabilities(split, training, asked, weighted.weights if weighted else None)
            chosen = weighted.predict(scores, split.classes) if weighted else scores.idxmax(axis="columns")
            for name, row in zip(chosen, scores.to_dict("records"), strict=True):
                yield {"scores": row, "predicted": str(name), "is_tuned": bool(weighted)}

        items = [_Item(id, row) for row, id in self._rows["id"].items()]
        evidence.collect(_TABLE, items, scored, batch_size=max(1, len(items)), label="held-out rows")

    def judge(self, trial: Trial, card: Scorecard) -> str:
        people = self._rows["person"][self._is_rare].nunique()
        is_enough = people >= _FEWEST_RARE_PEOPLE
        if not is_enough:
            card.doubt(
                f"the held-out rows hold {count(people, 'person', 'people')} of the rare classes, too few to score on",
                f"Give it more rows: it takes {_FEWEST_RARE_PEOPLE} held-out ones of the rare classes.",
            )
        if not people:
            return ""
        stored = trial.evidence.rows(_TABLE)
        skill, before = self._skill(stored), self._skill(trial.before.rows(_TABLE)) if trial.before else None
        is_tuned = next(iter(stored.values()))["is_tuned"]
        for id, row in skill.rare_rows.iterrows():
            card.item(str(id), {"roc_auc": row["roc_auc"], "recall": row["recall"]})
        chance = float(np.mean([is_member.mean() for is_member in self._truth.values()]))
        pr_auc = card.add("pr_auc", _resampled(skill.pr_auc, people), control=chance)
        recall, f1 = card.add("recall", skill.mean("recall")), card.add("f1", _resampled(skill.f1, people))
        held_out = f"{count(len(self._rows), 'held-out row')}, {self._is_rare.sum():,} of them rare"
        if before is None:
            card.add("roc_auc", skill.mean("roc_auc"), control=0.5, judged=False)
            return f"trained on the real rows, a classifier has a PR-AUC of {pr_auc.value:.2f} on {held_out}"
        compared = f"PR-AUC is {pr_auc.value:.2f} (before: {before.pr_auc[0]:.2f}, by chance: {chance:.2f})"
        self._judge_ranking(skill, before, card, compared, is_judged=is_enough and not is_tuned)
        card.add("pr_auc_change", _resampled(skill.pr_auc - before.pr_auc, people))
        decisions = f"F1 is {f1.value:.2f} (before: {before.f1[0]:.2f})"
        change = _resampled(skill.f1 - before.f1, people)
        says = f"{compared}, and {decisions}, a change of {change.value:+.2f}"
        card.add("f1_change", change, says=says, advice=_NO_GAIN, judged=is_enough and is_tuned)
        if not is_tuned:
            return f"trained on the release, a classifier's {compared} on {held_out}"
        found, found_before = (number(value, "share") for value in (recall.value, before.mean("recall").value))
        return f"with the weights, {found} of rare rows are found (before: {found_before}), {decisions} and {compared}"

    def _judge_ranking(self, skill: _Skill, before: _Skill, card: Scorecard, compared: str, *, is_judged: bool) -> None:
        """A release must teach a classifier more than chance, provided that the real rows do."""
        limit, control = Classifier.metrics["roc_auc"].limit, before.mean("roc_auc").interval()
        if is_judged and not (limit and control and limit.holds(*control)):
            is_judged = False
            card.doubt(
                f"{compared}, but even the real rows do not clearly teach this classifier the rare classes",
                "Judge the release with a model of your own, or give it more rare rows.",
            )
        estimate = skill.mean("roc_auc")
        says = f"trained on the release, a classifier's {compared}, and its ROC-AUC {estimate.value:.2f}"
        card.add("roc_auc", estimate, says=says, advice=_NOISY, control=0.5, judged=is_judged)

    def _skill(self, stored: dict[str, Row]) -> _Skill:
        rows = [stored[id] for id in self._rows["id"]]
        predicted = np.array([row["predicted"] for row in rows])
        pr_auc, f1, rare_rows = [], [], []
        for name, is_member in self._truth.items():
            scores, is_chosen = np.array([row["scores"][name] for row in rows]), predicted == name
            pr_auc.append(_pr_auc(is_member, scores, self._counts))
            f1.append([_f1(is_member, is_chosen, counts) for counts in self._counts])
            others = np.sort(scores[~is_member])
            below = sum(np.searchsorted(others, scores[is_member], side) for side in ("left", "right")) / 2
            members = self._rows[is_member].set_index("id")[["person"]]
            rare_rows.append(members.assign(roc_auc=below / len(others), recall=is_chosen[is_member].astype(float)))
        return _Skill(np.nanmean(pr_auc, axis=0), np.nanmean(f1, axis=0), pd.concat(rare_rows))

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """How often each row occurs in each resample. Whole people are drawn, those with rare rows among themselves."""
        generator = np.random.default_rng(self._seed)
        owners, people = pd.factorize(self._rows["person"])
        is_rare = np.isin(np.arange(len(people)), owners[self._is_rare])
        draws = np.ones((_RESAMPLES + 1, len(people)), dtype=np.int16)
        for group in (is_rare, ~is_rare):
            if size := int(group.sum()):
                draws[1:, group] = generator.multinomial(size, np.full(size, 1 / size), _RESAMPLES)
        return list(draws[:, owners])


def _pr_auc(is_member: np.ndarray, scores: np.ndarray, resamples: list[np.ndarray]) -> list[float]:
    """Average precision. scikit-learn would sort the same scores again for each resample."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    areas = []
    for counts in resamples:
        hits, passed = np.bincount(ranks, counts * is_member), np.bincount(ranks, counts).cumsum()
        areas.append(hits @ (hits.cumsum() / np.maximum(passed, 1)) / hits.sum() if hits.any() else math.nan)
    return areas


def _f1(is_member: np.ndarray, is_chosen: np.ndarray, counts: np.ndarray) -> float:
    members = counts[is_member].sum()
    return 2 * counts[is_member & is_chosen].sum() / (members + counts[is_chosen].sum()) if members else math.nan


def _resampled(scores: np.ndarray, size: int) -> stats.Estimate:
    """The first score, with a percentile interval from the rest."""
    value = float(scores[0])

    def bounds(confidence: float, n: int) -> stats.Interval:
        ends = np.nanquantile(scores[1:], [(1 - confidence) / 2, (1 + confidence) / 2])
        low, high = value + (ends - value) * math.sqrt(size / n)
        return min(float(low), value), max(float(high), value)

    return stats.Estimate(value, size, bounds)
