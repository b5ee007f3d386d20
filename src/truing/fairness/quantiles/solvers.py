"""Solvers for the mixture that maximises the lowest quantile. They see a policy only through its returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import optimize

from truing.core import progress
from truing.fairness.quantiles.reference import Reference
from truing.fairness.rules import Rule

RESOLUTION = 2.0**-14  # Of the quantile: far finer than the error of sampling the reference.
# The rest are in normalised returns, where the optima span 0 to 1, or in shares of a mixture.
_ROUNDING = 1e-12
_NO_GAIN = 1e-7
_NO_WELFARE_GAIN = 1e-4
_NO_SHARE = 1e-7


@dataclass
class Pool:
    """The policies found so far, and their returns: less `floor`, in units of `scale`."""

    find: Callable[[np.ndarray], tuple[Rule, np.ndarray]]
    """From weights on the rewards to the best policy for them, and its returns."""
    floor: np.ndarray
    scale: np.ndarray
    max_calls: float = math.inf
    calls: int = 0
    rules: list[Rule] = field(default_factory=list)
    found_at: list[int] = field(default_factory=list)
    """For each policy, the number of calls that had been made when it was found."""

    def __post_init__(self) -> None:
        self.returns = np.empty((0, len(self.floor)))

    @property
    def is_exhausted(self) -> bool:
        return self.calls >= self.max_calls

    def ask(self, weights: np.ndarray) -> int:
        """Calls the learner with weights on the scaled returns, and returns the index of its policy."""
        self.calls += 1
        raw = weights / self.scale
        rule, returns = self.find(raw / raw.sum())
        scaled = (returns - self.floor) / self.scale
        if len(same := np.flatnonzero(np.abs(self.returns - scaled).max(axis=1) < _ROUNDING)):
            return int(same[0])
        self.rules.append(rule)
        self.found_at.append(self.calls)
        self.returns = np.vstack([self.returns, scaled])
        return len(self.rules) - 1

    def add_optima(self) -> None:
        for weights in np.eye(len(self.floor)):
            self.ask(weights)

    def improve(self, weights: np.ndarray, min_gain: float = _NO_GAIN) -> float | None:
        """The weighted return of the learner's answer, if it beats all that the pool had."""
        if self.is_exhausted:
            return None
        best = (self.returns @ weights).max()
        found = self.ask(weights)
        value = float(self.returns[found] @ weights)
        return value if value > best + min_gain else None

    def mixed(self, shares: np.ndarray) -> np.ndarray:
        return self.floor + self.scale * (shares @ self.returns[: len(shares)])


def column_generation(pool: Pool, reference: Reference) -> np.ndarray:
    """Solves a linear program over the pool, and asks the learner for the best policy under its dual variables."""

    def is_feasible(quantile: float) -> bool:
        wanted = reference.target(quantile)
        while (found := _max_margin(pool.returns, wanted)).margin < -_ROUNDING:
            value = pool.improve(found.duals)
            if value is None or value < found.duals @ wanted:  # Even the best for these duals falls short of them.
                return False
        return True

    _bisect(is_feasible, RESOLUTION, "Searching for the highest quantile")
    # An inexact learner may have fallen short at a quantile that a later policy brought within reach.
    shares = best_mixture(pool.returns, reference)
    wanted = np.minimum(reference.target(reference.quantiles(pool.mixed(shares)).min()), shares @ pool.returns)
    while solution := _max_welfare(pool.returns, wanted):
        shares, weights = solution.shares, 1 + solution.duals
        if pool.improve(weights / weights.mean(), _NO_WELFARE_GAIN) is None:
            break
    return shares


def best_mixture(returns: np.ndarray, reference: Reference) -> np.ndarray:
    """The shares of these normalised returns that give the highest lowest quantile.

    It descends from 1: the duals of each infeasible program give an upper bound on the answer.
    """

    def ceiling(duals: np.ndarray) -> float:
        most = (returns @ duals).max() + _ROUNDING
        return _bisect(lambda quantile: duals @ reference.target(quantile) <= most, RESOLUTION)

    quantile = 1.0
    while (found := _max_margin(returns, reference.target(quantile))).margin < -_ROUNDING and quantile > 0:
        quantile = min(ceiling(found.duals), quantile - RESOLUTION)
    return found.shares


def egalitarian(pool: Pool) -> np.ndarray:
    """The shares that maximise the lowest of the pool's returns."""
    while True:
        found = _max_margin(pool.returns, np.zeros(len(pool.floor)))
        if pool.improve(found.duals) is None:
            return found.shares


def multiplicative_weights(pool: Pool, reference: Reference, epsilon: float) -> np.ndarray:
    """Korkmaz's Algorithms 3 and 4: bisect on the quantile, then on the mean return, with a game for each target."""
    size = len(pool.floor)
    rounds = paper_rounds(size, epsilon)
    learning_rate = math.sqrt(2 * math.log(size + 1) / rounds)
    shares = np.full(len(pool.rules), 1 / len(pool.rules))

    def is_feasible(quantile: float, welfare: float) -> bool:
        nonlocal shares
        wanted = np.append(reference.target(quantile), welfare)
        weights, chosen = np.full(size + 1, 1 / (size + 1)), []
        for _ in progress.track(range(rounds), f"Rounds for the quantile {quantile:.3f}"):
            chosen.append(pool.ask(weights[:-1] + weights[-1] / size))
            shortfall = wanted - np.append(pool.returns[chosen[-1]], pool.returns[chosen[-1]].mean())
            if weights @ shortfall > _NO_GAIN:
                return False
            weights = weights * np.exp(learning_rate * shortfall.clip(-1, 1))
            weights /= weights.sum()
        shares = np.bincount(chosen) / rounds
        return True

    highest = _bisect(lambda quantile: is_feasible(quantile, 0.0), epsilon)
    _bisect(lambda welfare: is_feasible(highest, welfare), epsilon)
    return shares


def paper_rounds(stakeholders: int, epsilon: float) -> int:
    return math.ceil(math.log(stakeholders + 1) / epsilon**2)


def bisection_steps(resolution: float) -> int:
    return math.ceil(-math.log2(resolution))


def _bisect(holds: Callable[[float], bool], resolution: float, label: str = "") -> float:
    """The greatest value from 0 to 1 that was found to hold."""
    low, high, steps = 0.0, 1.0, range(bisection_steps(resolution))
    for _ in progress.track(steps, label) if label else steps:
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


@dataclass(frozen=True)
class _Solution:
    shares: np.ndarray
    duals: np.ndarray
    margin: float = 0.0


def _max_margin(returns: np.ndarray, wanted: np.ndarray) -> _Solution:
    """The mixture that exceeds all of `wanted` by the most."""
    size = len(returns)
    result = optimize.linprog(
        np.append(np.zeros(size), -1),
        A_ub=np.column_stack([-returns.T, np.ones(len(wanted))]),
        b_ub=-wanted,
        A_eq=np.append(np.ones(size), 0)[None],
        b_eq=[1],
        bounds=[(0, None)] * size + [(None, None)],
    )
    return _Solution(_drop_tiny_shares(result.x[:-1]), (-result.ineqlin.marginals).clip(min=0), float(result.x[-1]))


def _max_welfare(returns: np.ndarray, wanted: np.ndarray) -> _Solution | None:
    """The mixture with the most total return that meets `wanted`, or None if rounding makes that infeasible."""
    ones = np.ones((1, len(returns)))
    result = optimize.linprog(-returns.sum(axis=1), A_ub=-returns.T, b_ub=-wanted, A_eq=ones, b_eq=[1])
    return _Solution(_drop_tiny_shares(result.x), (-result.ineqlin.marginals).clip(min=0)) if result.success else None


def _drop_tiny_shares(shares: np.ndarray) -> np.ndarray:
    kept = np.where(shares > _NO_SHARE, shares, 0.0)
    return kept / kept.sum()
