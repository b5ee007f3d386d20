"""DistinSMOTE and ReconSMOTE (Ganev et al., "SMOTE and Mirrors", arXiv 2510.15083), on the rows of one class."""

import math
from dataclasses import dataclass

import numpy as np

from truing.core import progress
from truing.privacy.leakage.collinearity import ROUNDING_VARIANCE, error_bound
from truing.privacy.leakage.coordinates import Space, closest, nearest
from truing.privacy.leakage.intersections import Intersections, intersect
from truing.privacy.leakage.lines import Lines, find_triples, peel, remove_interior
from truing.privacy.leakage.precision import Floats, Indices, Mask

_MIN_INTERSECTIONS = 5
_FEW_INTERSECTIONS = 0.1  # As a share of the rows left after peeling.
_ABOUT_HALF = 0.45
_CORNER_COSINE = 0.95
_SHARE_OF_COPIES = 0.25
_CHANCE_INTERSECTIONS = 2  # Rounding makes lines thick, and three of them can then meet by accident.
_MIN_SUPPORTING_LINES = 4
_PAIR_BUDGET, _MIN_PAIRS = 50_000_000, 2_500  # For all suspects together, and for each.
_NEAR, _WIDE, _WIDEST = 8, 96, 512  # How many neighbours to look among.
_ROWS_SAMPLED = 200


@dataclass(frozen=True)
class AttackResult:
    """What DistinSMOTE or ReconSMOTE recovered from one class."""

    is_mixed: bool
    """Whether the release holds real rows as well as synthetic ones."""
    picked: Indices
    """The rows that were identified as real."""
    rebuilt: Floats
    """The reconstructed records, which are not among the rows, as points."""
    lines: Lines
    originals: float
    """The estimated number of real rows behind SMOTE's output, or zero if unknown."""

    def __len__(self) -> int:
        return len(self.picked) + len(self.rebuilt)

    def records(self, points: Floats) -> Floats:
        return np.concatenate([points[self.picked], self.rebuilt])


def run_attack(points: Floats, space: Space, repeated: Indices | tuple[()] = ()) -> AttackResult:
    """Runs whichever attack fits the release. The points are distinct; `repeated` ones stand for several rows."""
    with progress.task("lines", 4, logged=False) as advance:
        ends = peel(points, space)
        advance(1)
        triples = find_triples(points, np.setdiff1d(np.arange(len(points)), ends), ends, space)
        lines = Lines.fit(points, triples, space.axes)
        advance(1)
        # A smooth curve is peeled as well, but its rows do not lie between the few that are left.
        if not len(triples) or len(triples) < _ABOUT_HALF * (len(points) - len(ends)):
            return AttackResult(False, ends[:0], points[:0], lines, 0)
        intersections = intersect(lines, space)
        is_row = _matches_row(intersections, points[ends], space.axes)
        advance(1)
        if len(is_row) >= _MIN_INTERSECTIONS:
            is_mixed = float(np.mean(is_row & _is_alone(intersections, points[ends], lines, space.axes))) > _ABOUT_HALF
            if not space.is_rounded and len(is_row) < _FEW_INTERSECTIONS * len(ends):
                is_mixed = is_mixed and not _share_copies(triples, repeated)
        else:
            is_mixed = _share_corners(triples, lines, space.axes) and not _share_copies(triples, repeated)
        if not is_mixed:
            return _reconstruct(points, triples, intersections, lines, space)
        missing = intersections.points[~is_row]
        picked = _distinguish(points, ends, triples, missing, space)
        missing = missing[closest(missing[:, : space.axes], points[picked, : space.axes])[1] > lines.blur(space.axes)]
        return AttackResult(True, picked, missing, lines, len(picked) + len(missing))


def _matches_row(intersections: Intersections, rows: Floats, axes: int) -> Mask:
    _, distances = closest(intersections.points[:, :axes], rows[:, :axes])
    return distances**2 <= (intersections.variances + ROUNDING_VARIANCE) * error_bound(axes)


def _is_alone(intersections: Intersections, ends: Floats, lines: Lines, axes: int) -> Mask:
    """Whether one end alone lies near each intersection, as where its lines share a real row."""
    second = nearest(intersections.points[:, :axes], ends[:, :axes], 2)[:, 1]
    return np.linalg.norm(ends[second, :axes] - intersections.points[:, :axes], axis=1) > lines.nearby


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
    return bool(is_corner.sum() >= max(2, len(lines) / 10, _ABOUT_HALF * len(is_corner)))


def _share_copies(triples: Indices, repeated: Indices | tuple[()]) -> bool:
    """Between two equal real rows SMOTE draws copies. Lines end in those, though no other real row was released."""
    shared = np.flatnonzero(np.bincount(_tip_rows(triples)) > 1)
    return bool(np.isin(shared, repeated).sum() >= _SHARE_OF_COPIES * len(shared))


def _distinguish(points: Floats, ends: Indices, triples: Indices, missing: Floats, space: Space) -> Indices:
    """DistinSMOTE's last pass: a wider search around the ends that few lines support.

    An outlier's segments reach far into the crowd. And where a real row was left out, as by a later split, its
    segments end in new rows, which only the `missing` intersection can remove.
    """
    candidates = np.concatenate([points[ends], missing])
    is_doubtful = np.bincount(_tip_rows(triples), minlength=len(points))[ends] < _MIN_SUPPORTING_LINES
    left = remove_interior(candidates, np.arange(len(ends) if len(missing) or space.is_rounded else 0), space, _WIDE)
    for is_beside_an_end in (True, False):
        suspects = np.flatnonzero(is_doubtful[left[left < len(ends)]])
        pairs = max(_MIN_PAIRS, _PAIR_BUDGET // max(1, len(suspects)))
        neighbours, reach = (_NEAR, pairs // _NEAR) if is_beside_an_end else (min(math.isqrt(pairs), _WIDEST), 0)
        left = left[remove_interior(candidates[left], suspects, space, neighbours, reach)]
    return ends[left[left < len(ends)]]


def _reconstruct(
    points: Floats, triples: Indices, intersections: Intersections, lines: Lines, space: Space
) -> AttackResult:
    """ReconSMOTE, iterated: two rows and a known record make a line, so each round's records can reveal more."""
    loose, known = points[np.setdiff1d(np.arange(len(points)), triples)], 0
    while len(intersections.points) > known:
        known = len(intersections.points)
        anchors = np.concatenate([loose, intersections.points])
        triples = find_triples(anchors, np.arange(len(loose)), np.arange(len(anchors)), space, thorough=False)
        if len(open_ended := triples[triples[:, 0] < len(loose)]):
            lines += Lines.fit(anchors, open_ended, space.axes)
        # With fewer tips left to pair, this also reaches those of an outlier, which lie far apart.
        intersections = intersect(lines, space, intersections)
        loose = loose[np.setdiff1d(np.arange(len(loose)), triples)]
    is_chance = space.is_rounded and len(intersections.points) <= _CHANCE_INTERSECTIONS
    found = intersections.points[:0] if is_chance else intersections.points
    if space.is_rounded:  # Beside a record, thick lines also seem to meet on one of its segments.
        found = found[remove_interior(found, np.arange(len(found)), space)]
    return AttackResult(False, triples[:0, 0], found, lines, _originals(points, found, space))


def _originals(rows: Floats, records: Floats, space: Space) -> float:
    """Estimates the number of real rows: the share of rows between two known records is about the recall squared."""
    if len(records) < 2:
        return 0
    sample = rows[:: 1 + len(rows) // _ROWS_SAMPLED]
    points = np.concatenate([sample, records])
    explained = len(find_triples(points, np.arange(len(sample)), np.arange(len(sample), len(points)), space))
    return len(records) / float(np.sqrt(explained / len(sample))) if explained else 0
