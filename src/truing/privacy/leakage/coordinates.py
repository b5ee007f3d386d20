"""The coordinates in which the attacks work: one unit along an axis is one rounding step of its column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree
from sklearn.neighbors import NearestNeighbors

from truing.privacy.leakage.precision import Floats, Indices, Precision

MIN_AXES = 2
_FINEST_STEP = 1e-8  # As a share of the spread. Angles from dot products resolve nothing finer.
_MAX_UNEVEN_STEPS = 1e3  # Beyond this, the finest column would make all lines look parallel.
_HARMLESS_STEP = 1e-5
_UNSCALED = 3.0
# Which search is quickest: a tree for few axes and few neighbours, and scikit-learn once its start-up cost pays.
_MAX_AXES_FOR_A_TREE, _TREE_PAYS, _MAX_PAIRS_AT_ONCE = 12, 60, 1_000_000


@dataclass(frozen=True)
class Space:
    """The first `axes` columns are tested for lines. The rest, which are too coarse, only help to find neighbours."""

    axes: int
    origin: Floats
    units: Floats
    spreads: Floats
    weights: Floats
    """Turns coordinates into those in which neighbours are sought."""

    @classmethod
    def of(cls, values: Floats, precisions: Sequence[Precision]) -> Self:
        axes, spreads = len(precisions), values.std(axis=0)
        spreads[spreads == 0] = 1
        shares = np.array([precision.step for precision in precisions]) / spreads[:axes]
        units = spreads.copy()
        units[:axes] *= np.maximum(shares, max(_FINEST_STEP, shares.max() / _MAX_UNEVEN_STEPS))
        weights = np.where(np.arange(len(units)) < axes, units / spreads, 0)
        return cls(axes, values.mean(axis=0), units, spreads, weights)

    @property
    def coarseness(self) -> float:
        """The typical rounding step, as a share of its column's spread."""
        return float(np.median(self.units[: self.axes] / self.spreads[: self.axes]))

    @property
    def is_rounded(self) -> bool:
        """Whether it is coarse enough to make any difference to the attacks."""
        return self.coarseness > _HARMLESS_STEP

    def views(self) -> list["Space"]:
        """The raw and the standardised metric: the file does not say in which SMOTE chose its neighbours."""
        raw = replace(self, weights=self.units / self.spreads.max())
        return [raw, self] if self.spreads.max() > _UNSCALED * self.spreads.min() else [raw]

    def points(self, values: Floats) -> Floats:
        return (values - self.origin) / self.units

    def values(self, points: Floats) -> Floats:
        return points * self.units + self.origin

    def neighbours(self, points: Floats, anchors: Floats, amount: int) -> Indices:
        return nearest(points * self.weights, anchors * self.weights, amount)


def nearest(points: Floats, anchors: Floats, amount: int) -> Indices:
    """For each point, the indices of its nearest anchors, nearest first."""
    amount = min(amount, len(anchors))
    if not len(points):
        return np.empty((0, amount), dtype=np.intp)
    is_small = len(points) * len(anchors) <= _MAX_PAIRS_AT_ONCE
    if points.shape[1] <= _MAX_AXES_FOR_A_TREE and not (is_small and amount * _TREE_PAYS > len(anchors)):
        return KDTree(anchors).query(points, amount)[1].reshape(len(points), amount)
    if is_small:
        distances = points @ (-2 * anchors.T) + np.einsum("ad,ad->a", anchors, anchors)
        each, chosen = np.arange(len(points))[:, None], distances.argpartition(amount - 1, axis=1)[:, :amount]
        return chosen[each, distances[each, chosen].argsort(axis=1)]
    return NearestNeighbors(algorithm="brute").fit(anchors).kneighbors(points, amount, return_distance=False)


def closest(points: Floats, anchors: Floats) -> tuple[Indices, Floats]:
    """Each point's nearest anchor and the distance to it, which is exactly zero for a copy."""
    indices = nearest(points, anchors, 1)[:, 0]
    return indices, np.linalg.norm(points - anchors[indices], axis=1)
