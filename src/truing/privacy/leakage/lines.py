"""Finding SMOTE's segments: peel off every row that lies between two others, and fit lines between the rest."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from truing.privacy.leakage.collinearity import ROUNDING_VARIANCE, fit_segments, min_separation
from truing.privacy.leakage.coordinates import Space
from truing.privacy.leakage.precision import Floats, Indices

# Each pass leaves fewer rows, so the next can afford to look further.
_PEEL_NEIGHBOURS = (8, 24)
_MAX_PART = 5_000  # The search for neighbours costs the square of this, and not of the whole class.
_LAST_PASS_NEIGHBOURS = 48
_TRIPLE_NEIGHBOURS = (16, 40, 128)
_NEARBY = 0.04
_MAX_BLUR = 10
_MIN_SHARE_REMOVED = 0.2


@dataclass(frozen=True)
class Lines:
    """Straight lines, each fitted to its rows. A place on one is its distance from the centre, along the direction."""

    centres: Floats
    directions: Floats
    extents: Floats
    """The places of the first and the last row."""
    sizes: Floats
    scatters: Floats
    """The sum of the rows' squared places."""

    @classmethod
    def fit(cls, points: Floats, triples: Indices, axes: int) -> Self:
        """One line for each pair of ends in `triples`, whose rows are (an end, a point between, the other end)."""
        pairs, owners = np.unique(triples[:, 0] * len(points) + triples[:, 2], return_inverse=True)
        ends = np.column_stack(np.divmod(pairs, len(points)))
        owners = np.concatenate([owners, np.repeat(np.arange(len(ends)), 2)])
        members = points[np.concatenate([triples[:, 1], ends.ravel()])]
        sizes = np.bincount(owners).astype(float)
        centres = group_sums(members, owners) / sizes[:, None]
        members -= centres[owners]
        chords = points[ends[:, 1], :axes] - points[ends[:, 0], :axes]
        places = np.einsum("pd,pd->p", members[:, :axes], chords[owners])
        directions = group_sums(members * places[:, None], owners)
        directions /= np.linalg.norm(directions[:, :axes], axis=1, keepdims=True)
        places = np.einsum("pd,pd->p", members[:, :axes], directions[owners, :axes])
        extents = places[len(triples) :].reshape(-1, 2)
        return cls(centres, directions, extents, sizes, group_sums(places**2, owners))

    def __add__(self, other: Self) -> Self:
        return type(self)(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    def __len__(self) -> int:
        return len(self.centres)

    @cached_property
    def nearby(self) -> float:
        """A distance that is negligible beside the median length of a line."""
        return _NEARBY * float(np.median(np.diff(self.extents)))

    def blur(self, axes: int) -> float:
        """Two estimates of a record that lie closer than this are of the same one."""
        return min(self.nearby, _MAX_BLUR * min_separation(axes))

    def at(self, lines: Indices, places: Floats) -> Floats:
        return self.centres[lines] + places[:, None] * self.directions[lines]

    def tips(self) -> Floats:
        """Both ends of every line: those of line `i` are `2 * i` and `2 * i + 1`."""
        return self.at(np.repeat(np.arange(len(self)), 2), self.extents.ravel())

    def variance(self, lines: Indices, places: Floats) -> Floats:
        """How uncertain rounding leaves each line at a place, along any one axis."""
        return ROUNDING_VARIANCE * (1 / self.sizes[lines] + places**2 / self.scatters[lines])


def group_sums(values: Floats, groups: Indices) -> Floats:
    membership = (np.ones(len(groups)), (groups, np.arange(len(groups))))
    return sparse.csr_array(membership, shape=(groups.max(initial=-1) + 1, len(groups))) @ values


def peel(points: Floats, space: Space) -> Indices:
    """The rows that lie between no two others: the real ones if they are there, or else the ends of each segment."""
    parts = _partition(points * space.weights, np.arange(len(points)))
    left = np.sort(np.concatenate([_thin(points, part, space, _PEEL_NEIGHBOURS[0]) for part in parts]))
    for neighbours in _PEEL_NEIGHBOURS[1:]:
        left = _thin(points, left, space, neighbours)
    return left[remove_interior(points[left], np.arange(len(left)), space)]


def _thin(points: Floats, left: Indices, space: Space, neighbours: int) -> Indices:
    while True:
        inside = fit_segments(points[left], points[left], space, neighbours, shortest=min_separation(space.axes)).holds
        left = left[~inside]
        if inside.mean() < _MIN_SHARE_REMOVED:
            return left


def _partition(points: Floats, rows: Indices) -> list[Indices]:
    """Halves the rows across their widest column until each part is small. Most of a segment stays in one part."""
    if len(rows) <= _MAX_PART:
        return [rows]
    order = np.argsort(points[rows, points[rows].std(axis=0).argmax()], kind="stable")
    return [part for half in np.array_split(rows[order], 2) for part in _partition(points, half)]


def remove_interior(
    points: Floats, suspects: Indices, space: Space, neighbours: int = _LAST_PASS_NEIGHBOURS, reach: int = 0
) -> Indices:
    """The points left after removing each suspect that lies between two others, even next to an end.

    Two rows a rounding step apart each lie between the other and something else, so only the better fit may go.
    """
    stays = np.ones(len(points), dtype=bool)
    while len(suspects):
        left = np.flatnonzero(stays)
        fits = fit_segments(points[suspects], points[left], space, neighbours, reach=reach)
        order = np.argsort(fits.residual, kind="stable")[: fits.holds.sum()]
        for suspect, (first, second) in zip(suspects[order], left[fits.ends[order]], strict=True):
            stays[suspect] = not (stays[first] and stays[second])
        suspects = suspects[fits.holds & stays[suspects]]
    return np.flatnonzero(stays)


def find_triples(points: Floats, rows: Indices, ends: Indices, space: Space, *, thorough: bool = True) -> Indices:
    """The triples (an end, a row, the other end) for those of `rows` that lie between two of `ends`."""
    triples = [np.empty((0, 3), dtype=np.intp)]
    for neighbours in _TRIPLE_NEIGHBOURS if thorough else _TRIPLE_NEIGHBOURS[1:2]:
        fits = fit_segments(points[rows], points[ends], space, neighbours)
        first, second = ends[fits.ends[fits.holds]].T
        triples.append(np.column_stack([first, rows[fits.holds], second]))
        rows = rows[~fits.holds]
    return np.concatenate(triples)
