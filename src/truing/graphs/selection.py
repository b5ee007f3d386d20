"""Model selection: dropping, tying and recommending settings. Nothing here reads a test node or a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from truing.core import stats
from truing.graphs.results import PointResult, Sweep, Targets
from truing.graphs.settings import Batching

_ALPHA = 1 - stats.CONFIDENCE
# Dropping a setting rests on one seed, so it takes this much accuracy beyond the tolerance, and a stricter test.
_DROP_MARGIN = 0.02
_DROP_ALPHA = 0.01
_ACCURACY_SLACK = 0.01
_LOSS_SLACK = 1.1
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Choice:
    best: PointResult
    """The most accurate."""
    candidates: list[PointResult]
    """Those that are accurate enough, from the least work to the most."""
    tied: list[PointResult]
    targets: Targets
    meets_target: bool

    @property
    def recommended(self) -> PointResult:
        return self.candidates[0]

    @classmethod
    def of(cls, sweep: Sweep, settings: Batching) -> Self:
        most_runs = max(len(outcome.runs) for outcome in sweep.usable)
        finalists = [outcome for outcome in sweep.usable if len(outcome.runs) == most_runs]
        best = max(finalists, key=lambda outcome: outcome.accuracy)
        leading = [one for one in finalists if one.accuracy >= best.accuracy - settings.tolerance - _ROUNDING]
        default = _default_targets(leading)
        targets = Targets(settings.target_accuracy or default.accuracy, settings.target_loss or default.loss)
        target = settings.target_accuracy
        enough = [one for one in finalists if target and min(one.accuracies) >= target]
        ranked_by = targets if enough else default
        candidates = sorted(enough or leading, key=lambda one: (np.mean(one.work(ranked_by)), one.peak))
        return cls(best, candidates, _tied(sweep.usable, best), targets, meets_target=bool(enough) or not target)


def select_survivors(sweep: Sweep, settings: Batching) -> list[PointResult]:
    """After one seed: all but those that trail the best by far more than the tolerance, and not by chance."""
    if not settings.early_stopping or not sweep.usable:
        return sweep.usable
    best = max(sweep.usable, key=lambda outcome: outcome.accuracy)
    needed = min(best.accuracy - settings.tolerance, settings.target_accuracy or 1) - _DROP_MARGIN
    return [one for one in sweep.usable if one.accuracy >= needed or _p_by_nodes(best, one) > _DROP_ALPHA]


def difference(one: PointResult, other: PointResult, split: str) -> stats.Estimate:
    """The difference in accuracy, paired by node."""
    changes = one.correct(split).mean(axis=0) - other.correct(split).mean(axis=0)
    return stats.mean((changes * one.weights(split)).tolist())


def differ_beyond_seeds(groups: Sequence[Sequence[float]]) -> bool | None:
    """Whether settings differ more than the seeds of one setting do, by an F test. None if that cannot be told."""
    groups = [group for group in groups if len(group)]
    variance, freedom = _pooled_variance(groups)
    if len(groups) < 2 or not freedom:
        return None
    centre = np.mean(np.concatenate(groups))
    between = sum(len(group) * (np.mean(group) - centre) ** 2 for group in groups) / (len(groups) - 1)
    return bool(special.fdtrc(len(groups) - 1, freedom, between / max(variance, _ROUNDING**2)) < _ALPHA)


def _default_targets(leading: Sequence[PointResult]) -> Targets:
    """A little short of the worst leading run's best, which it may have touched only once, by luck."""
    runs = [run for outcome in leading for run in outcome.runs]
    return Targets(
        max(0.0, min(run["best"]["accuracy"] for run in runs) - _ACCURACY_SLACK),
        max(min(point["loss"] for point in run["curve"]) for run in runs) * _LOSS_SLACK,
    )


def _tied(outcomes: Sequence[PointResult], best: PointResult) -> list[PointResult]:
    """To be clearly worse, a setting must trail by more than the choice of nodes explains, and more than seeds do."""
    variance, freedom = _pooled_variance([outcome.accuracies for outcome in outcomes])

    def p_by_seeds(other: PointResult) -> float:
        error = math.sqrt(variance * (1 / len(best.runs) + 1 / len(other.runs)))
        return 2 * float(special.stdtr(freedom, -abs(best.accuracy - other.accuracy) / error)) if error else 0.0

    others = [outcome for outcome in outcomes if outcome is not best]
    p_values = stats.holm([max(_p_by_nodes(best, other), p_by_seeds(other)) for other in others])
    tied = [one for one, p in zip(others, p_values, strict=True) if p >= _ALPHA or one.accuracy > best.accuracy]
    return [best, *tied]


def _p_by_nodes(one: PointResult, other: PointResult) -> float:
    p_value = difference(one, other, "validation").p_value
    return 1.0 if p_value is None else p_value


def _pooled_variance(groups: Sequence[Sequence[float]]) -> tuple[float, int]:
    """The variance within a setting, pooled over all of them, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    return float(sum(np.var(group) * len(group) for group in groups)) / max(1, freedom), freedom
