"""Uniform samples from the convex hull of a few points, whatever its dimension.

Dirichlet weights on the points are uniform only where the points are affinely independent. Any other hull is cut into
simplices: those of the lower hull of the points, each lifted to a height of its own.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, spatial

from truing.core import progress

MAX_SIMPLICES = 300_000
_WALKERS = 1000
_WARM_UP = 20
_STEPS_PER_INDEPENDENT_SAMPLE = 4  # A walker's successive places are alike.
_FLAT = 1e-9


@dataclass(frozen=True)
class HullSamples:
    shares: sparse.csr_array
    """For each sample, the weight of each point."""
    method: str
    independent: int
    """The effective sample size."""


def sample_hull(points: np.ndarray, count: int, rng: np.random.Generator) -> HullSamples:
    """`points` are distinct, centred, and span all of their columns."""
    size, rank = points.shape
    if rank == 0 or size == rank + 1:
        corners, method = np.tile(np.arange(size), (count, 1)), "Dirichlet weights on a simplex"
    elif _max_facets(size, rank + 1) <= MAX_SIMPLICES:
        simplices = _simplices(points, _heights(points, rng))
        volumes = np.abs(np.linalg.det(points[simplices[:, 1:]] - points[simplices[:, :1]]))
        corners, method = rng.choice(simplices, count, p=volumes / volumes.sum()), "simplices chosen by volume"
    else:
        corners, shares = _BilliardWalk(points, rng).sample(count)
        return HullSamples(_to_sparse(corners, shares, size), "a billiard walk", count // _STEPS_PER_INDEPENDENT_SAMPLE)
    return HullSamples(_to_sparse(corners, rng.dirichlet(np.ones(corners.shape[1]), count), size), method, count)


def _to_sparse(corners: np.ndarray, shares: np.ndarray, size: int) -> sparse.csr_array:
    starts = np.arange(len(corners) + 1) * corners.shape[1]
    return sparse.csr_array((shares.ravel(), corners.ravel(), starts), shape=(len(corners), size))


def _max_facets(size: int, dimension: int) -> int:
    """McMullen's upper bound theorem."""
    low, high = dimension // 2, (dimension + 1) // 2
    return math.comb(size - high, low) + math.comb(size - low - 1, high - 1)


def _heights(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A paraboloid gives Delaunay's simplices, which are not thin. The jitter settles every tie between them."""
    squares = np.square(points).sum(axis=1)
    return squares / squares.max() + 0.05 * rng.random(len(points))


def _simplices(points: np.ndarray, heights: np.ndarray) -> np.ndarray:
    hull = spatial.ConvexHull(np.column_stack([points, heights]), qhull_options="Qt Qx Q12")
    return np.unique(np.sort(hull.simplices[hull.equations[:, -2] < -_FLAT]), axis=0)


class _BilliardWalk:
    """The billiard walk of Polyak and Gryazina, for hulls with too many simplices to list.

    A walker knows only the simplex that it is in. It finds the next by a pivot of the dual simplex method, and is
    reflected where there is none. So a step needs no linear program, and all walkers move at once.
    """

    def __init__(self, points: np.ndarray, rng: np.random.Generator) -> None:
        self._rng = rng
        self._columns = np.column_stack([points, np.ones(len(points))])
        self._heights = _heights(points, rng)
        self._reach = float(np.linalg.norm(points, axis=1).mean())
        start = rng.dirichlet(np.ones(len(points))) @ self._columns
        lowest = optimize.linprog(self._heights, A_eq=self._columns.T, b_eq=start).x
        corners = np.argsort(-lowest)[: len(start)]
        self._corners, self._shares = np.tile(corners, (_WALKERS, 1)), np.tile(lowest[corners], (_WALKERS, 1))

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        states = []
        for _ in progress.track(range(_WARM_UP + math.ceil(count / _WALKERS)), "Sampling the reference"):
            self._glide()
            states.append((self._corners.copy(), self._shares.copy()))
        corners, shares = (np.concatenate(part[_WARM_UP:])[:count] for part in zip(*states, strict=True))
        return corners, shares / shares.sum(axis=1, keepdims=True)

    def _glide(self) -> None:
        inverse = np.linalg.inv(self._columns[self._corners].transpose(0, 2, 1))
        heading = self._rng.normal(size=(_WALKERS, self._columns.shape[1] - 1))
        heading /= np.linalg.norm(heading, axis=1, keepdims=True)
        left = self._rng.exponential(self._reach, _WALKERS).clip(max=2 * self._reach)
        who = np.arange(_WALKERS)
        while len(who):
            rates = (inverse[:, :, :-1] @ heading[:, :, None])[:, :, 0]
            times = np.divide(self._shares[who], -rates, out=np.full(rates.shape, np.inf), where=rates < 0)
            walls, time = times.argmin(axis=1), np.minimum(times.min(axis=1), left)
            self._shares[who] = (self._shares[who] + time[:, None] * rates).clip(min=0)
            on = left > time
            who, inverse, heading, left, walls = who[on], inverse[on], heading[on], (left - time)[on], walls[on]
            self._cross(who, inverse, heading, walls)

    def _cross(self, who: np.ndarray, inverse: np.ndarray, heading: np.ndarray, walls: np.ndarray) -> None:
        """Moves each walker through its wall, or turns it back. Changes `inverse` and `heading` in place."""
        wall = inverse[np.arange(len(who)), walls]
        beyond = wall @ self._columns.T
        is_beyond = beyond < -_FLAT * np.abs(beyond).max(axis=1, keepdims=True)
        passes = is_beyond.any(axis=1)
        normal = wall[~passes, :-1] / np.linalg.norm(wall[~passes, :-1], axis=1, keepdims=True)
        heading[~passes] -= 2 * (heading[~passes] * normal).sum(axis=1, keepdims=True) * normal
        who, walls, basis, rows = who[passes], walls[passes], inverse[passes], np.arange(passes.sum())
        above = self._heights - (self._heights[self._corners[who]][:, None] @ basis)[:, 0] @ self._columns.T
        slopes = np.divide(above, -beyond[passes], out=np.full(above.shape, np.inf), where=is_beyond[passes])
        entering = slopes.argmin(axis=1)
        column = basis @ self._columns[entering][:, :, None]
        pivot = wall[passes] / column[rows, walls]
        basis -= column * pivot[:, None]
        basis[rows, walls] = pivot
        inverse[passes], self._corners[who, walls] = basis, entering
