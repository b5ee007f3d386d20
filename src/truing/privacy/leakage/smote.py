"""SMOTE (Chawla et al., 2002), for the controls and for membership inference, and the recall that it allows."""

import numpy as np
from scipy import stats

from truing.privacy.leakage.coordinates import nearest
from truing.privacy.leakage.precision import Floats, Indices

NEIGHBOURS = 5
"""The default of imbalanced-learn. The attacks do not need it; the bounds and the controls assume it."""
_ROWS_FOR_A_LINE = 3


class Smote:
    def __init__(self, rows: Floats, scales: Floats | float = 1.0) -> None:
        """Neighbours are chosen with each column divided by its scale."""
        self._rows = rows
        self._neighbours = nearest(rows / scales, rows / scales, NEIGHBOURS + 1)[:, 1:]

    def sample(self, amount: int, rng: np.random.Generator) -> Floats:
        starts = rng.integers(len(self._rows), size=amount)
        ends = self._neighbours[starts, rng.integers(self._neighbours.shape[1], size=amount)]
        return self._rows[starts] + rng.random((amount, 1)) * (self._rows[ends] - self._rows[starts])

    @property
    def mutual_share(self) -> float:
        """How often a row is a neighbour of its own neighbour, so that their segment is drawn from both ends."""
        own = np.arange(len(self._rows))[:, None, None]
        return float((self._neighbours[self._neighbours] == own).any(axis=2).mean())


def local_subset(points: Floats, size: int, rng: np.random.Generator) -> Indices:
    """At most `size` points that lie together. A random sample would be sparser, and so easier to attack."""
    return np.sort(nearest(points[rng.integers(len(points), size=1)], points, size)[0])


def approximate_recall_bound(ratio: float) -> float:
    """The least expected recall of ReconSMOTE, given `ratio` new rows for each real one."""
    return _bound(stats.poisson.sf(_ROWS_FOR_A_LINE - 1, ratio / NEIGHBOURS))


def recall_bound(real: int, new: int, mutual_share: float) -> float:
    """The same from the exact counts, and allowing for the segments that are drawn from both ends."""
    one_way, mutual = stats.binom.sf(_ROWS_FOR_A_LINE - 1, new, np.array([1, 2]) / (real * NEIGHBOURS))
    return _bound((1 - mutual_share) * one_way + mutual_share * mutual)


def _bound(seen: float) -> float:
    """A record needs three of its k segments. If X are seen, then k p = E[X] <= 2 + (k - 2) P(X >= 3)."""
    return max(0.0, float(NEIGHBOURS * seen - 2) / (NEIGHBOURS - 2))
