"""What the theorems of Liu et al. say of batch size and fan-out, and what a sweep shows."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special
from scipy.stats import rankdata, spearmanr

from truing.core.grouping import group_by
from truing.core.stats import NOTHING, Estimate, Interval
from truing.graphs.results import EVALUATION_SPACING, PointResult, Sweep, Targets

BOUND_EXPONENTS = {"mse": (2.5, -0.5), "cross-entropy": (-1.0, -2.5)}
"""The powers of batch size and fan-out in the bounds on the steps to a loss: Theorems 1 and 2."""
_MIN_RANKED = 4
_SPEARMAN_VARIANCE = 1.06  # Of Fisher's z, times n - 3 (Fieller, Hartley and Pearson).


def measured_exponents(outcomes: Sequence[PointResult], targets: Targets) -> list[Estimate]:
    """The same two powers, by least squares on logarithms, over the settings whose runs all reach the target loss."""
    reached = [(one, steps) for one in outcomes if (steps := one.mean_of_all(one.to_loss(targets)))]
    sizes = np.log([[one.batch_size, one.fan_out] for one, _ in reached]).reshape(-1, 2)
    varied = [axis for axis in range(2) if len(set(sizes[:, axis])) > 1]
    design = np.column_stack([sizes[:, varied], np.ones(len(sizes))])
    freedom = len(design) - design.shape[1]
    if freedom < 1 or np.linalg.matrix_rank(design) < design.shape[1]:
        return [NOTHING, NOTHING]
    slopes, squares, *_ = np.linalg.lstsq(design, np.log([steps for _, steps in reached]))
    # Steps are known only to the next evaluation, so even a perfect fit is as uncertain as that rounding.
    variance = max(squares.sum() / freedom, math.log(EVALUATION_SPACING) ** 2 / 12)
    errors = np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
    found = {axis: _slope(slopes[at], errors[at], len(design), freedom) for at, axis in enumerate(varied)}
    return [found.get(axis, NOTHING) for axis in range(2)]


def gap_correlation(sweep: Sweep) -> Estimate:
    """Over fan-outs, within each batch size. So our guess at the score of nodes outside the batch drops out."""
    scores, gaps = list[float](), list[float]()
    groups = [own for own in group_by(sweep.usable, lambda one: one.batch_size).values() if len(own) > 1]
    for own in groups:
        centre = (len(own) + 1) / 2
        scores += (rankdata([one.probe["fan_out_term"] for one in own]) - centre).tolist()
        gaps += (rankdata([np.mean(one.gaps(sweep.common_loss)) for one in own]) - centre).tolist()
    return rank_correlation(scores, gaps, len(groups))


def rank_correlation(first: Sequence[float], second: Sequence[float], strata: int = 1) -> Estimate:
    if len(first) - strata + 1 < _MIN_RANKED or len(set(first)) < 2 or len(set(second)) < 2:
        return NOTHING
    value = float(spearmanr(first, second).statistic)

    def bounds(confidence: float, n: int) -> Interval:
        spread = math.tanh(special.ndtri((1 + confidence) / 2) * math.sqrt(_SPEARMAN_VARIANCE / (n - 2 - strata)))
        return (value - spread) / (1 - value * spread), (value + spread) / (1 + value * spread)

    # Fisher's interval has no width at a perfect order, which a few settings can show by chance.
    return Estimate(value, len(first), bounds if abs(value) < 1 - 1e-9 else None)


def _slope(value: float, error: float, size: int, freedom: int) -> Estimate:
    def bounds(confidence: float, n: int) -> Interval:
        spread = special.stdtrit(freedom + n - size, (1 + confidence) / 2) * error * math.sqrt(size / n)
        return float(value - spread), float(value + spread)

    return Estimate(float(value), size, bounds)
