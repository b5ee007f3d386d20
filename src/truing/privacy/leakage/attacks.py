"""DistinSMOTE and ReconSMOTE (Ganev et al., "SMOTE and Mirrors", arXiv 2510.15083), on the rows of one class."""

from dataclasses import dataclass

import numpy as np

from truing.core import progress
from truing.privacy.leakage.lines import Lines, peel, strike_singly, trace
from truing.privacy.leakage.meetings import Meetings, meet
from truing.privacy.leakage.precision import Floats, Indices, Mask
from truing.privacy.leakage.space import Space, closest, nearest
from truing.privacy.leakage.triples import ROUNDING_VARIANCE, allowance

_ENOUGH_MEETINGS = 5
_MOSTLY = 0.45
_CORNER_COSINE = 0.95
_MEETINGS_BY_CHANCE = 2  # Rounding makes lines thick, and three of them can then meet by accident.
_MOST_ROUNDS = 4
_LINES_THAT_VOUCH = 4
_PAIRS_AFFORDED = 3e7
_WIDEST_LOOK = (96, 1024)


@dataclass(frozen=True)
class Exposure:
    """What one class gives away."""

    is_mixed: bool
    """Whether real rows stand among the new ones."""
    picked: Indices
    """The rows that are real."""
    rebuilt: Floats
    """The records that are not among the rows, as points."""
    lines: Lines
    originals: float
    """About how many real rows SMOTE drew from. Zero where nothing shows it."""

    def __len__(self) -> int:
        return len(self.picked) + len(self.rebuilt)

    def records(self, points: Floats) -> Floats:
        return np.concatenate([points[self.picked], self.rebuilt])


def expose(points: Floats, space: Space) -> Exposure:
    """Runs whichever attack fits the release. The points must be distinct."""
    with progress.task("lines", 4, logged=False) as advance:
        ends = peel(points, space)
        advance(1)
        triples = trace(points, np.setdiff1d(np.arange(len(points)), ends), ends, space)
        lines = Lines.fit(points, triples, space.axes)
        advance(1)
        # A smooth curve is peeled as well, but its rows do not lie between the few that are left.
        if not len(triples) or len(triples) < _MOSTLY * (len(points) - len(ends)):
            return Exposure(False, ends[:0], points[:0], lines, 0)
        meetings = meet(lines, space)
        is_row = _is_a_row(meetings, points[ends], lines, space.axes)
        advance(1)
        if len(is_row) >= _ENOUGH_MEETINGS:
            is_mixed = float(np.mean(is_row & _is_alone(meetings, points[ends], lines, space.axes))) > _MOSTLY
        else:
            is_mixed = _share_corners(triples, lines, space.axes)
        if not is_mixed:
            return _reconstruct(points, triples, meetings, lines, space)
        missing = meetings.points[~is_row]
        picked = _distinguish(points, ends, triples, missing, space)
        return Exposure(True, picked, missing, lines, len(picked) + len(missing))


def _is_a_row(meetings: Meetings, rows: Floats, lines: Lines, axes: int) -> Mask:
    _, distances = closest(meetings.points[:, :axes], rows[:, :axes])
    explained = np.sqrt((meetings.variances + ROUNDING_VARIANCE) * allowance(axes))
    return distances <= np.maximum(explained, lines.blur(axes))


def _is_alone(meetings: Meetings, ends: Floats, lines: Lines, axes: int) -> Mask:
    """Lines end in one real row together. Without it each ends by itself, however near rounding brings them."""
    second = nearest(meetings.points[:, :axes], ends[:, :axes], 2)[:, 1]
    return np.linalg.norm(ends[second, :axes] - meetings.points[:, :axes], axis=1) > lines.nearby


def _tip_rows(triples: Indices) -> Indices:
    """The row at each tip of each line."""
    return np.unique(triples[:, ::2], axis=0).ravel()


def _share_corners(triples: Indices, lines: Lines, axes: int) -> bool:
    """A new row lies on one segment only, so a row that ends two is real. This decides where few lines meet.

    The two must form a corner, since the pieces of a smooth curve share their ends too.
    """
    rows = _tip_rows(triples)
    order = np.argsort(rows, kind="stable")
    is_shared = np.diff(rows[order]) == 0
    one, other = (lines.directions[side[is_shared] // 2, :axes] for side in (order[:-1], order[1:]))
    is_corner = np.abs(np.einsum("pd,pd->p", one, other)) < _CORNER_COSINE
    return bool(is_corner.sum() >= max(2, len(lines) / 10, _MOSTLY * len(is_corner)))


def _distinguish(points: Floats, ends: Indices, triples: Indices, missing: Floats, space: Space) -> Indices:
    """A last and widest look at the ends that few lines vouch for.

    An outlier's segments reach far into the crowd. And where a real row was left out, as by a later split, its
    segments end in new rows, which only the `missing` meeting point can strike.
    """

    def strike(ends: Indices, suspects: Indices) -> Indices:
        neighbours = int(np.clip(np.sqrt(_PAIRS_AFFORDED / max(1, len(suspects))), *_WIDEST_LOOK))
        kept = strike_singly(np.concatenate([points[ends], missing]), suspects, space, neighbours)
        return ends[kept[kept < len(ends)]]

    if len(missing):
        ends = strike(ends, np.arange(len(ends)))
    return strike(
        ends, np.flatnonzero(np.bincount(_tip_rows(triples), minlength=len(points))[ends] < _LINES_THAT_VOUCH)
    )


def _reconstruct(points: Floats, triples: Indices, meetings: Meetings, lines: Lines, space: Space) -> Exposure:
    """Two rows make no line, but two rows and a known record do. So each round's records can reveal more."""
    size = len(points)
    loose = np.setdiff1d(np.arange(size), triples)
    for _ in range(_MOST_ROUNDS):
        known = len(meetings.points)
        if not known or not len(loose):
            break
        records = np.arange(len(points), len(points) + known)
        points = np.concatenate([points, meetings.points])
        more = trace(points, loose, np.concatenate([loose, records]), space)
        loose = np.setdiff1d(loose, more)
        if not len(more := more[more[:, 0] < size]):
            break
        triples = np.concatenate([triples, more])
        lines = Lines.fit(points, triples, space.axes)
        meetings = meet(lines, space)
        if len(meetings.points) <= known:
            break
    is_chance = space.is_rounded and len(meetings.points) <= _MEETINGS_BY_CHANCE
    found = meetings.points[:0] if is_chance else meetings.points
    return Exposure(False, loose[:0], found, lines, _originals(points[:size], found, space))


def _originals(rows: Floats, records: Floats, space: Space) -> float:
    """A row lies between two known records about as often as the square of the share of records that are known."""
    if len(records) < 2:
        return 0
    sample = rows[:: 1 + len(rows) // 300]
    points = np.concatenate([sample, records])
    explained = len(trace(points, np.arange(len(sample)), np.arange(len(sample), len(points)), space))
    return len(records) / float(np.sqrt(explained / len(sample))) if explained else 0
