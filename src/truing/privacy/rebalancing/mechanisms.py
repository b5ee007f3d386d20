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
    """Answers private queries until epsilon is spent. One person has at most `rows_per_person` of the rows."""

    def __init__(self, epsilon: float, rows_per_person: int) -> None:
        dp.enable_features("contrib")
        self._epsilon = epsilon
        self._rows_per_person = rows_per_person
        self.spent = Fraction()

    def scale(self, share: float) -> float:
        """The Laplace scale of a count that costs this share of the budget."""
        return _MARGIN * self._rows_per_person / (share * self._epsilon)

    def counts(self, columns: Sequence[np.ndarray], shape: Sequence[int], share: float) -> np.ndarray:
        """The noisy number of rows in each combination of cells. A row with an `UNCOUNTED` cell is in none."""
        space = dp.vector_domain(dp.atom_domain(T="i32")), dp.symmetric_distance()
        histogram = dp.t.make_count_by_categories(*space, list(range(math.prod(shape))), null_category=False, TOA="i64")
        mechanism = self._charge(histogram >> dp.m.then_laplace(self.scale(share)))
        return np.array(mechanism(flatten_cells(columns, shape).astype(np.int32)), dtype=float).reshape(shape)

    def best(self, scores: Sequence[int], share: float) -> int:
        """Report noisy max: the index of a high score, among scores of sensitivity 1."""
        space = dp.vector_domain(dp.atom_domain(T="i64")), dp.linf_distance(T="i64")
        mechanism = self._charge(dp.m.make_noisy_max(*space, dp.max_divergence(), 2 * self.scale(share)))
        return int(mechanism(list(scores)))

    def _charge(self, mechanism: Any) -> Any:
        cost = Fraction(mechanism.map(self._rows_per_person))
        if self.spent + cost > self._epsilon:
            raise RuntimeError("a query would exceed the privacy budget")
        self.spent += cost
        return mechanism


def flatten_cells(columns: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """One cell number for each row that is counted in all the columns."""
    cells = np.array(columns)
    return np.ravel_multi_index(tuple(cells[:, (cells != UNCOUNTED).all(axis=0)]), tuple(shape))
