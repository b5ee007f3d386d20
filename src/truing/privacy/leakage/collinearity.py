"""The collinearity test behind both attacks: does a point lie between two others, within rounding error?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from truing.privacy.leakage.coordinates import Space
from truing.privacy.leakage.precision import Floats, Indices, Mask

ROUNDING_VARIANCE = 1 / 12  # Of an error that is uniform over one step.
_SEPARATION_FACTOR = 3.0
_CELLS_PER_BLOCK = 250_000  # Keeps a block in the processor's cache.
_NEIGHBOURS_PER_SEARCH = 4_000_000  # Keeps memory flat.


@dataclass(frozen=True)
class SegmentFits:
    """For each point, the two anchors that it lies best between, and how far it is off their line."""

    ends: Indices
    residual: Floats
    """The squared distance, as a share of the most that rounding explains. Infinite where no pair is opposite."""

    @property
    def holds(self) -> Mask:
        return self.residual <= 1


def error_bound(freedom: Floats | int) -> Floats:
    """A bound on the sum of that many squared errors of variance one, which uniform errors hardly ever pass."""
    return np.asarray(freedom + 3 * np.sqrt(2 * freedom) + 2)


def min_separation(axes: int) -> float:
    """The least distance at which a neighbour gives a direction. A nearer one is collinear with almost anything."""
    return _SEPARATION_FACTOR * float(np.sqrt(2 * ROUNDING_VARIANCE * error_bound(axes - 1)))


def fit_segments(
    points: Floats, anchors: Floats, space: Space, neighbours: int, *, reach: int = 0, shortest: float = 0
) -> SegmentFits:
    """Finds the pair of nearest anchors that each point lies best between, ignoring those within `shortest` of it.

    With `reach`, one of the two may be any of that many nearest.
    """
    ends, residual = np.empty((len(points), 2), dtype=np.intp), np.empty(len(points))
    for block, around in _neighbourhoods(points, anchors, space, max(neighbours, reach), neighbours):
        offsets = Offsets(anchors[around, : space.axes] - points[block, None, : space.axes], shortest)
        fits = (Offsets(offsets.vectors[:, :neighbours], shortest) if reach else offsets).opposite(offsets)
        ends[block], residual[block] = np.take_along_axis(around, fits.ends, axis=1), fits.residual
    return SegmentFits(np.sort(ends, axis=1), residual)


def block_slices(size: int, cells_each: int, cells: int = _CELLS_PER_BLOCK) -> Iterator[slice]:
    length = 1 + cells // max(1, cells_each)
    return (slice(start, start + length) for start in range(0, size, length))


def _neighbourhoods(
    points: Floats, anchors: Floats, space: Space, amount: int, paired: int
) -> Iterator[tuple[Indices, Indices]]:
    """Small blocks of points with their neighbours. These are sought for many blocks at once, which is quicker."""
    for batch in block_slices(len(points), min(amount, len(anchors)), _NEIGHBOURS_PER_SEARCH):
        rows, around = np.arange(len(points))[batch], space.neighbours(points[batch], anchors, amount)
        for block in block_slices(len(rows), around.shape[1] * max(paired, space.axes)):
            yield rows[block], around[block]


class Offsets:
    """The vectors from each of some points to its neighbours."""

    def __init__(self, vectors: Floats, shortest: float) -> None:
        self.vectors = vectors
        self.lengths = np.sqrt(np.einsum("pnd,pnd->pn", vectors, vectors))
        self.directions = vectors / np.where(self.lengths > shortest, self.lengths, np.inf)[..., None]

    def opposite(self, others: "Offsets") -> SegmentFits:
        """For each point, the pair of one of these offsets and one of `others` that is closest to collinear."""
        cosines = self.directions @ np.ascontiguousarray(others.directions.transpose(0, 2, 1))
        partners = cosines.argmin(axis=2)
        each = np.arange(len(cosines))
        cosine = cosines.reshape(partners.size, -1)[np.arange(partners.size), partners.ravel()].reshape(partners.shape)
        mine, theirs = self.lengths, others.lengths[each[:, None], partners]
        with np.errstate(invalid="ignore", divide="ignore"):
            heights = (mine * theirs) ** 2 * (1 - cosine**2) / (mine**2 + theirs**2 - 2 * mine * theirs * cosine)
        heights[cosine >= 0] = np.inf
        first = heights.argmin(axis=1)
        second = partners[each, first]
        # Dot products lose half the digits, so they only choose the pair. Its distance is worked out directly.
        residual = _residual(self.vectors[each, first], others.vectors[each, second])
        return SegmentFits(np.column_stack([first, second]), np.where(cosine[each, first] < 0, residual, np.inf))


def _residual(first: Floats, second: Floats) -> Floats:
    chord = second - first
    with np.errstate(invalid="ignore", divide="ignore"):
        along = -np.einsum("pd,pd->p", first, chord) / np.einsum("pd,pd->p", chord, chord)
    off = first + along[:, None] * chord
    variance = ROUNDING_VARIANCE * (1 + along**2 + (1 - along) ** 2)
    # A column in which all three agree adds no error, and must not widen the tolerance.
    freedom = np.maximum(1, ((first != 0) | (second != 0)).sum(axis=1) - 1)
    return np.einsum("pd,pd->p", off, off) / (variance * error_bound(freedom))
