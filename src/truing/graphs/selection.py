"""Dropping, tying and recommending settings. Nothing here reads a test node or a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from truing.core import stats
from truing.graphs.results import Outcome, Sweep, Targets
from truing.graphs.settings import Batching

_LEVEL = 1 - stats.CONFIDENCE
# Dropping a setting rests on one seed, so it takes this much accuracy beyond the tolerance, and a stricter test.
_HOPELESS_LAG = 0.02
_HOPELESS_LEVEL = 0.01
_ACCURACY_SLACK = 0.01
_LOSS_SLACK = 1.1
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Choice:
    best: Outcome
    """The most accurate."""
    candidates: list[Outcome]
    """Those that are accurate enough, from the least work to the most."""
    tied: list[Outcome]
    targets: Targets
    meets_target: bool

    @property
    def recommended(self) -> Outcome:
        return self.candidates[0]

    @classmethod
    def of(cls, sweep: Sweep, settings: Batching) -> Self:
        most_runs = max(len(outcome.runs) for outcome in sweep.usable)
        finalists = [outcome for outcome in sweep.usable if len(outcome.runs) == most_runs]
        best = max(finalists, key=lambda outcome: outcome.accuracy)
        leading = [one for one in finalists if one.accuracy >= best.accuracy - settings.tolerance - _ROUNDING]
        usual = _usual_targets(leading)
        targets = Targets(settings.target_accuracy or usual.accuracy, settings.target_loss or usual.loss)
        target = settings.target_accuracy
        enough = [one for one in finalists if target and min(one.accuracies) >= target]
        ranked_by = targets if enough else usual
        candidates = sorted(enough or leading, key=lambda one: (np.mean(one.work(ranked_by)), one.peak))
        return cls(best, candidates, _tied(sweep.usable, best), targets, meets_target=bool(enough) or not target)


def worth_repeating(sweep: Sweep, settings: Batching) -> list[Outcome]:
    """After one seed: all but those that trail the best by far more than the tolerance, and not by chance."""
    if not settings.early_stopping or not sweep.usable:
        return sweep.usable
    best = max(sweep.usable, key=lambda outcome: outcome.accuracy)
    needed = min(best.accuracy - settings.tolerance, settings.target_accuracy or 1) - _HOPELESS_LAG
    return [one for one in sweep.usable if one.accuracy >= needed or _p_by_nodes(best, one) > _HOPELESS_LEVEL]


def difference(one: Outcome, other: Outcome, split: str) -> stats.Estimate:
    """In accuracy, paired by node."""
    changes = one.hits(split).mean(axis=0) - other.hits(split).mean(axis=0)
    return stats.mean(changes.tolist())


def differ_beyond_seeds(groups: Sequence[Sequence[float]]) -> bool | None:
    """Whether settings differ more than the seeds of one setting do, by an F test. None if that cannot be told."""
    groups = [group for group in groups if len(group)]
    variance, freedom = _between_seeds(groups)
    if len(groups) < 2 or not freedom:
        return None
    centre = np.mean(np.concatenate(groups))
    between = sum(len(group) * (np.mean(group) - centre) ** 2 for group in groups) / (len(groups) - 1)
    return bool(special.fdtrc(len(groups) - 1, freedom, between / max(variance, _ROUNDING**2)) < _LEVEL)


def _usual_targets(leading: Sequence[Outcome]) -> Targets:
    """A little short of the worst leading run's best, which it may have touched only once, by luck."""
    runs = [run for outcome in leading for run in outcome.runs]
    return Targets(
        max(0.0, min(run["best"]["accuracy"] for run in runs) - _ACCURACY_SLACK),
        max(min(point["loss"] for point in run["curve"]) for run in runs) * _LOSS_SLACK,
    )


def _tied(outcomes: Sequence[Outcome], best: Outcome) -> list[Outcome]:
    """To be clearly worse, a setting must trail by more than the choice of nodes explains, and more than seeds do."""
    variance, freedom = _between_seeds([outcome.accuracies for outcome in outcomes])

    def p_by_seeds(other: Outcome) -> float:
        error = math.sqrt(variance * (1 / len(best.runs) + 1 / len(other.runs)))
        return 2 * float(special.stdtr(freedom, -abs(best.accuracy - other.accuracy) / error)) if error else 0.0

    others = [outcome for outcome in outcomes if outcome is not best]
    p_values = stats.holm([max(_p_by_nodes(best, other), p_by_seeds(other)) for other in others])
    tied = [one for one, p in zip(others, p_values, strict=True) if p >= _LEVEL or one.accuracy > best.accuracy]
    return [best, *tied]


def _p_by_nodes(one: Outcome, other: Outcome) -> float:
    p_value = difference(one, other, "validation").p_value
    return 1.0 if p_value is None else p_value


def _between_seeds(groups: Sequence[Sequence[float]]) -> tuple[float, int]:
    """The variance within a setting, pooled over all of them, and its degrees of freedom."""
    freedom = sum(len(group) - 1 for group in groups)
    return float(sum(np.var(group) * len(group) for group in groups)) / max(1, freedom), freedom
