"""A policy's quantiles and welfare metrics, from stored returns alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from truing.core import stats
from truing.core.stats import Estimate, Interval
from truing.fairness.quantiles.reference import Reference, lowest

RESAMPLES = 1000


@dataclass(frozen=True)
class Baselines:
    """The reference and the known policies' returns. Arrays are policies x episodes x stakeholders."""

    stakeholders: list[str]
    reference: Reference
    optima: np.ndarray
    others: np.ndarray
    """Each stakeholder's worst policy where that can be found, and otherwise the random one, if there is one."""

    @cached_property
    def known(self) -> np.ndarray:
        return np.concatenate([self.optima, self.others])

    @property
    def indifferent(self) -> list[str]:
        """The stakeholders who get the same from every known policy."""
        is_flat = np.ptp(self.known.mean(axis=1), axis=0) <= self.reference.tie
        return [name for name, flat in zip(self.stakeholders, is_flat, strict=True) if flat]


@dataclass(frozen=True)
class StakeholderQuantiles:
    baselines: Baselines
    label: str
    episodes: np.ndarray

    @cached_property
    def quantiles(self) -> list[Estimate]:
        return self.baselines.reference.estimates(self.episodes)

    @cached_property
    def quantile(self) -> Estimate:
        return lowest(self.quantiles)

    @property
    def worst_off(self) -> str:
        return self.baselines.stakeholders[int(np.argmin([one.value for one in self.quantiles]))]

    @property
    def is_exact(self) -> bool:
        return len(self.episodes) == 1

    def mean(self, values: np.ndarray) -> Estimate:
        return stats.census(float(values[0]), 1) if self.is_exact else stats.mean(values.tolist())

    def shares(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each return, min-max scaled from the stakeholder's worst to its best. It is 1 where those are equal."""
        weights = np.full(len(self.episodes), 1 / len(self.episodes)) if weights is None else weights
        means = weights @ self.baselines.known
        worst, best = means.min(axis=0), means.max(axis=0)
        has_a_stake = best - worst > self.baselines.reference.tie
        shares = np.divide(weights @ self.episodes - worst, best - worst, np.ones(len(best)), where=has_a_stake)
        return shares.clip(0, 1)

    def welfare(self, measure: Callable[[np.ndarray], float]) -> Estimate:
        value, size = measure(self.shares()), len(self.episodes)
        if self.is_exact:
            return stats.census(value, len(self.baselines.stakeholders))
        resamples = stats.resample_counts(size, RESAMPLES, np.random.default_rng(0))
        errors = [measure(self.shares(counts / size)) - value for counts in resamples]
        return stats.bootstrap(Estimate(value, size), errors, size).clipped(0.0, 1.0)

    def change_from(self, before: "StakeholderQuantiles") -> Estimate:
        """The change in the lowest quantile. Its interval combines the two (Newcombe's method), as if independent."""
        new, old = self.quantile, before.quantile
        change = new.value - old.value
        if np.array_equal(self.episodes, before.episodes):
            return stats.census(change, new.n)

        def bounds(confidence: float, n: int) -> Interval:
            (new_low, new_high), (old_low, old_high) = (one.interval(confidence, n) or (0, 1) for one in (new, old))
            down = math.hypot(new.value - new_low, old_high - old.value)
            return change - down, change + math.hypot(new_high - new.value, old.value - old_low)

        return Estimate(change, new.n, bounds)


def nash_welfare(shares: np.ndarray) -> float:
    return float(np.exp(np.log(shares).mean())) if shares.min() > 1e-12 else 0.0


def gini(shares: np.ndarray) -> float:
    return float(np.abs(shares[:, None] - shares).sum() / (2 * len(shares) * shares.sum())) if shares.any() else 0.0
