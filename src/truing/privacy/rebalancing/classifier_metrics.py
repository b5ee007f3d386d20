"""PR-AUC, ROC-AUC, recall and F1 of the rare classes on held-out rows, with a bootstrap over people."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from truing.core import stats
from truing.core.evidence import Row

_RESAMPLES = 400


@dataclass(frozen=True)
class ClassifierMetrics:
    """Each score on the held-out rows as they are, and then on each resample of them."""

    pr_auc: np.ndarray
    f1: np.ndarray
    rare_rows: pd.DataFrame
    """By item id: its `person`, its `recall`, and as `roc_auc` the share of other classes' rows ranked below it."""

    def mean(self, name: str) -> stats.Estimate:
        people = self.rare_rows.groupby("person")[name]
        if name == "recall" and len(people) == len(self.rare_rows):
            return stats.rate(self.rare_rows[name].tolist())
        return stats.ratio(people.sum().tolist(), people.size().tolist()).clipped(0.0, 1.0)


class HeldOut:
    """Rows of a `Split`. A rare class counts only if they hold both members of it and others."""

    def __init__(self, rows: pd.DataFrame, rare_classes: list[str], seed: int) -> None:
        self.rows = rows
        self._seed = seed
        members = {name: (rows["class"] == name).to_numpy() for name in rare_classes}
        self._members = {name: is_member for name, is_member in members.items() if 0 < is_member.mean() < 1}
        self.is_rare = rows["class"].isin(list(self._members)).to_numpy()
        self.rare_people: int = rows["person"][self.is_rare].nunique()

    @property
    def pr_auc_by_chance(self) -> float:
        return float(np.mean([is_member.mean() for is_member in self._members.values()]))

    def evaluate(self, stored: dict[str, Row]) -> ClassifierMetrics:
        rows = [stored[id] for id in self.rows["id"]]
        predicted = np.array([row["predicted"] for row in rows])
        pr_auc, f1, rare_rows = [], [], []
        for name, is_member in self._members.items():
            scores, is_chosen = np.array([row["scores"][name] for row in rows]), predicted == name
            pr_auc.append(_pr_auc(is_member, scores, self._counts))
            f1.append([_f1(is_member, is_chosen, counts) for counts in self._counts])
            others = np.sort(scores[~is_member])
            below = sum(np.searchsorted(others, scores[is_member], side) for side in ("left", "right")) / 2
            members = self.rows[is_member].set_index("id")[["person"]]
            rare_rows.append(members.assign(roc_auc=below / len(others), recall=is_chosen[is_member].astype(float)))
        return ClassifierMetrics(np.nanmean(pr_auc, axis=0), np.nanmean(f1, axis=0), pd.concat(rare_rows))

    def estimate(self, scores: np.ndarray) -> stats.Estimate:
        """The first of a `ClassifierMetrics`'s scores, with a percentile interval from the rest."""
        value, size = float(scores[0]), self.rare_people
        return stats.bootstrap(stats.Estimate(value, size), scores[1:] - value, size)

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        """Each row's count in each resample. People are resampled whole, stratified by whether they have a rare row."""
        rng = np.random.default_rng(self._seed)
        owners, people = pd.factorize(self.rows["person"])
        is_rare = np.isin(np.arange(len(people)), owners[self.is_rare])
        counts = np.ones((_RESAMPLES + 1, len(people)), dtype=np.int16)
        for group in (is_rare, ~is_rare):
            if size := int(group.sum()):
                counts[1:, group] = list(stats.resample_counts(size, _RESAMPLES, rng))
        return list(counts[:, owners])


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
