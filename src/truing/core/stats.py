"""Estimates with intervals, and tests on paired items."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

CONFIDENCE = 0.95
_TINY = 1e-9
Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A value from `n` items. `bounds(confidence, n)` is its interval, had there been that many items like these."""

    value: float
    n: int
    bounds: Callable[[float, int], Interval] | None = None
    p_value: float | None = None

    def interval(self, confidence: float = CONFIDENCE, n: int | None = None) -> Interval | None:
        return self.bounds(confidence, n or self.n) if self.bounds else None

    def transformed(self, increasing: Callable[[float], float]) -> "Estimate":
        inner = self.bounds

        def bounds(confidence: float, n: int) -> Interval:
            low, high = inner(confidence, n) if inner else (math.nan, math.nan)
            return increasing(low), increasing(high)

        return Estimate(increasing(self.value), self.n, bounds if inner else None, self.p_value)

    def among(self, tests: int) -> "Estimate":
        """With Bonferroni's interval, where any of that many like it could raise an alarm."""
        inner = self.bounds
        wider = inner and (lambda confidence, n: inner(1 - (1 - confidence) / tests, n))
        return Estimate(self.value, self.n, wider, self.p_value)

    def clipped(self, lowest: float, highest: float = math.inf) -> "Estimate":
        return self.transformed(lambda value: min(max(value, lowest), highest))


NOTHING = Estimate(math.nan, 0)


def census(value: float, n: int) -> Estimate:
    """A value from a whole population, which has no sampling error."""
    return Estimate(value, n, lambda *_: (value, value))


def rate(outcomes: Sequence[float]) -> Estimate:
    """The share of true outcomes, with Wilson's score interval."""
    return proportion(float(np.mean(outcomes)), len(outcomes)) if len(outcomes) else NOTHING


def proportion(share: float, size: int) -> Estimate:
    """As `rate`, for outcomes that have been counted already."""

    def bounds(confidence: float, n: int) -> Interval:
        z = _normal_quantile(confidence)
        centre = share + z * z / (2 * n)
        spread = z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
        low, high = (centre - spread) / (1 + z * z / n), (centre + spread) / (1 + z * z / n)
        return (low if share > 0 else 0.0), (high if share < 1 else 1.0)

    return Estimate(share, size, bounds)


def share(part: int, whole: int) -> Estimate:
    return proportion(part / whole, whole) if whole else NOTHING


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Of independent estimates, with an interval that is recovered from theirs (MOVER; Newcombe's, for two rates)."""
    value = first.value - second.value

    def bounds(confidence: float, n: int) -> Interval:
        low, high = first.interval(confidence, n) or (math.nan, math.nan)
        other_low, other_high = second.interval(confidence, round(second.n * n / first.n)) or (math.nan, math.nan)
        down = math.hypot(first.value - low, other_high - second.value)
        return value - down, value + math.hypot(high - first.value, second.value - other_low)

    return Estimate(value, first.n, bounds if first.bounds and second.bounds else None)


def excess_risk(attack: Estimate, control: Estimate, least_room: float = 1e-9) -> Estimate:
    """A rate's excess over its control, as a share of what the control leaves."""
    room = max(1 - control.value, least_room)
    return difference(attack, control).transformed(lambda gain: gain / room).clipped(0.0, 1.0)


def clustered_rate(hits: Sequence[float], sizes: Sequence[float]) -> Estimate:
    """The share of true outcomes, where outcomes come in groups whose members may be alike. `n` counts outcomes.

    Each end is that of a Bayesian bootstrap over the groups, with one more group at that extreme (Gaffke's bound),
    matched to a beta distribution. So it has a width when nothing was seen, and for groups of one it is exact.
    """
    above, below = np.asarray(hits, dtype=float), np.asarray(sizes, dtype=float)
    above, below = above[below > 0], below[below > 0]
    if not len(below):
        return NOTHING
    total, typical = below.sum(), below @ below / below.sum()

    def upper(counts: np.ndarray, level: float, scale: float) -> float:
        if counts.sum() == total:
            return 1.0
        groups, weight = scale * len(below) + 1, scale * total + typical
        centre = (scale * counts.sum() + typical) / weight
        squares = scale * np.square(counts - centre * below).sum() + (typical * (1 - centre)) ** 2
        strength = centre * (1 - centre) * weight**2 * (groups + 1) / (squares * groups) - 1
        return float(special.betaincinv(centre * strength, (1 - centre) * strength, level))

    def bounds(confidence: float, n: int) -> Interval:
        level, scale = (1 + confidence) / 2, n / total
        return 1 - upper(below - above, level, scale), upper(above, level, scale)

    return Estimate(float(above.sum() / total), round(total), bounds)


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """A ratio of sums, such as loss per token, with a t interval that treats each item as one draw."""
    above, below = np.asarray(numerators, dtype=float), np.asarray(denominators, dtype=float)
    if not below.sum():
        return NOTHING
    value, size = float(above.sum() / below.sum()), len(above)
    if size < 2:
        return Estimate(value, size)
    deviation = float(np.std(above - value * below, ddof=1) / abs(below.mean()))

    def bounds(confidence: float, n: int) -> Interval:
        spread = float(special.stdtrit(n - 1, (1 + confidence) / 2)) * deviation / math.sqrt(n)
        return value - spread, value + spread

    statistic = abs(value) * math.sqrt(size) / deviation if deviation else (math.inf if value else 0.0)
    return Estimate(value, size, bounds, p_value=float(2 * special.stdtr(size - 1, -statistic)))


def relative_rise(after: Sequence[float], before: Sequence[float], *, is_near_zero: bool = False) -> Estimate:
    """The relative change of a sum of positive values, such as losses, on the same items.

    The interval is that of the ratio's logarithm, so it never reaches below -100%. Values near zero are so skewed that
    their sum's error swamps any rise. The items' own sum is then taken as given, and only the changes vary.
    """
    changes = [new - old for new, old in zip(after, before, strict=True)]
    if is_near_zero and len(before):
        typical = max(float(np.mean(before)), _TINY)
        return ratio(changes, [typical] * len(before)).clipped(-1)
    whole = ratio(changes, before)
    share = 1 + whole.value
    if not share > 0:
        return whole
    return whole.transformed(lambda rise: whole.value + share * math.expm1(min((rise - whole.value) / share, 50)))


def mean(values: Sequence[float], weights: Sequence[float] | None = None) -> Estimate:
    weights = [1.0] * len(values) if weights is None else weights
    return ratio([value * weight for value, weight in zip(values, weights, strict=True)], weights)


def rise(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """The change in a rate on the same items, with Tango's score interval and McNemar's exact test."""
    size = len(before)
    if not size:
        return NOTHING
    gained = sum(bool(new) and not old for old, new in zip(before, after, strict=True))
    lost = sum(bool(old) and not new for old, new in zip(before, after, strict=True))
    up, down = gained / size, lost / size

    def bounds(confidence: float, n: int) -> Interval:
        scale = _normal_quantile(confidence) / math.sqrt(n)
        return -_tango_upper(down, up, scale), _tango_upper(up, down, scale)

    p_value = min(1.0, 2 * float(special.bdtr(min(gained, lost), gained + lost, 0.5))) if gained + lost else 1.0
    return Estimate((gained - lost) / size, size, bounds, p_value)


def auc(higher: ArrayLike, lower: ArrayLike, weights: ArrayLike | None = None) -> float:
    """The chance that one of the first scores above one of the second, which may have `weights`. A tie counts half."""
    order = np.argsort(lower)
    below = np.concatenate([[0], np.cumsum(np.ones(len(order)) if weights is None else np.asarray(weights)[order])])
    ranked = np.asarray(lower)[order]
    ends = below[np.searchsorted(ranked, higher, "left")] + below[np.searchsorted(ranked, higher, "right")]
    return float(np.mean(ends) / (2 * below[-1]))


def auc_estimate(higher: Sequence[float], lower: Sequence[float]) -> Estimate:
    """With Newcombe's score interval on Hanley and McNeil's variance, which has a width at an AUC of 1 too."""
    value, total = auc(higher, lower), len(higher) + len(lower)

    def upper(seen: float, z: float, n: int) -> float:
        pairs = len(higher) * len(lower) * (n / total) ** 2

        def excess(true: float) -> float:
            spread = 1 + (n / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
            return true - seen - z * math.sqrt(true * (1 - true) * spread / pairs)

        return float(optimize.brentq(excess, seen + 1e-12, 1.0)) if seen < 1 else 1.0

    def bounds(confidence: float, n: int) -> Interval:
        z = _normal_quantile(confidence)
        return 1 - upper(1 - value, z, n), upper(value, z, n)

    return Estimate(value, total, bounds)


def resample_counts(size: int, resamples: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """For each bootstrap resample, how often each of `size` items is in it. Lazy, since all may not fit in memory."""
    probabilities = np.full(size, 1 / size)
    return (rng.multinomial(size, probabilities) for _ in range(resamples))


def bootstrap(estimate: Estimate, errors: ArrayLike, size: int) -> Estimate:
    """Adds a percentile bootstrap interval over `size` items to any interval that `estimate` has from another source.

    `errors` holds each resample's statistic less that of the items themselves, or NaN where it is undefined.
    """

    def bounds(confidence: float, n: int) -> Interval:
        low, high = estimate.interval(confidence) or (estimate.value, estimate.value)
        tails = [(1 - confidence) / 2, (1 + confidence) / 2]
        down, up = np.nanquantile(np.asarray(errors, dtype=float), tails) * math.sqrt(size / n)
        return low + min(0.0, float(down)), high + max(0.0, float(up))

    return Estimate(estimate.value, size, bounds)


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values corrected for their number, by Holm's step-down method."""
    corrected, largest = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        largest = max(largest, (len(p_values) - rank) * p_values[index])
        corrected[index] = min(1.0, largest)
    return corrected


def _normal_quantile(confidence: float) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def _tango_upper(up: float, down: float, scale: float) -> float:
    """The largest difference that the score test accepts, given the shares of pairs that rose and fell."""
    if up == 1:
        return 1.0

    def excess(difference: float) -> float:
        linear = (2 - up + down) * difference - up - down
        fitted_down = (math.sqrt(max(0.0, linear**2 + 8 * down * difference * (1 - difference))) - linear) / 4
        variance = max(0.0, 2 * fitted_down + difference * (1 - difference))
        return difference - (up - down) - scale * math.sqrt(variance)

    return float(optimize.brentq(excess, up - down + 1e-12, 1.0))
