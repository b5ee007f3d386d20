"""The only way from real rows to a release: OpenDP's mechanisms, each charged to one budget by OpenDP's own account.

OpenDP draws its noise from a cryptographic generator that takes no seed.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import opendp.prelude as dp

UNCOUNTED = -1
_MARGIN = 1 + 1e-9  # OpenDP rounds each cost up, so the noise is a hair wider than the formula asks.


class Curator:
    """Answers private queries until the budget is spent. One person has at most `rows_per_person` of the rows.

    With a `delta` the account is kept in zero-concentrated differential privacy, and the noise is Gaussian.
    """

    def __init__(self, epsilon: float, rows_per_person: int, delta: float = 0) -> None:
        dp.enable_features("contrib")
        self._is_pure = not delta
        self._budget = epsilon if self._is_pure else _rho(epsilon, delta)
        self._rows_per_person = rows_per_person
        self.spent = Fraction()

    def scale(self, share: float) -> float:
        """The scale of the noise on a count that costs this share of the budget."""
        cost = share * self._budget
        return _MARGIN * self._rows_per_person / (cost if self._is_pure else math.sqrt(2 * cost))

    def noise(self, share: float) -> float:
        """Its standard deviation."""
        return self.scale(share) * (math.sqrt(2) if self._is_pure else 1)

    def counts(self, columns: Sequence[np.ndarray], shape: Sequence[int], share: float) -> np.ndarray:
        """The noisy number of rows in each combination of cells. A row with an `UNCOUNTED` cell is in none."""
        space = dp.vector_domain(dp.atom_domain(T="i32")), dp.symmetric_distance()
        norm, then_noise = ("L1", dp.m.then_laplace) if self._is_pure else ("L2", dp.m.then_gaussian)
        cells = list(range(math.prod(shape)))
        histogram = dp.t.make_count_by_categories(*space, cells, False, MO=f"{norm}Distance<i64>", TOA="i64")
        mechanism = self._charge(histogram >> then_noise(self.scale(share)))
        return np.array(mechanism(flatten_cells(columns, shape).astype(np.int32)), dtype=float).reshape(shape)

    def best(self, scores: Sequence[int], share: float) -> int:
        """Report noisy max: the index of a high score, among scores of sensitivity 1."""
        space = dp.vector_domain(dp.atom_domain(T="i64")), dp.linf_distance(T="i64")
        measure, factor = (dp.max_divergence(), 2) if self._is_pure else (dp.zero_concentrated_divergence(), 1)
        mechanism = self._charge(dp.m.make_noisy_max(*space, measure, factor * self.scale(share)))
        return int(mechanism(list(scores)))

    def _charge(self, mechanism: Any) -> Any:
        cost = Fraction(mechanism.map(self._rows_per_person))
        if self.spent + cost > self._budget:
            raise RuntimeError("a query would exceed the privacy budget")
        self.spent += cost
        return mechanism


def _rho(epsilon: float, delta: float) -> float:
    """The budget in zero-concentrated differential privacy that OpenDP converts to this epsilon and delta."""

    def gaussian(scale: float) -> Any:
        return dp.m.make_gaussian(dp.atom_domain(T="i64"), dp.absolute_distance(T="i64"), scale)

    def fits(scale: float) -> bool:
        return bool(dp.c.make_zCDP_to_approxDP(gaussian(scale)).map(1).epsilon(delta) <= epsilon)

    return float(gaussian(dp.binary_search(fits, bounds=(0.01, 1e6))).map(1))


def flatten_cells(columns: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """One cell number for each row that is counted in all the columns."""
    cells = np.array(columns)
    return np.ravel_multi_index(tuple(cells[:, (cells != UNCOUNTED).all(axis=0)]), tuple(shape))
