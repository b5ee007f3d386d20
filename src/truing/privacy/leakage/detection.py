"""The significance test for SMOTE: whether a class has more collinear rows than chance explains."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import stats

from truing.privacy.leakage.collinearity import Offsets, block_slices, min_separation
from truing.privacy.leakage.coordinates import MIN_AXES, Space
from truing.privacy.leakage.precision import Floats, Mask

_ROWS_SCREENED, _OBVIOUS_EXCESS = 80, 0.2  # A quick screen settles most releases.
_ROWS_TESTED = 600
_NEIGHBOURS = 24
_CONTROLS = 4
_STEPS_BESIDE = 2.5
_COARSE = 5e-3
_CONTROL_RANK = 64
_MAX_RESIDUAL = 0.6  # Most of SMOTE's rows fit this well, and most chance ones do not.
_THINNING = 6
_MIN_AFTER_THINNING = 100
_SIGNIFICANCE = 1e-4
# The control resembles chance without being it, least of all in a plane. So a small excess means nothing.
_MIN_EXCESS, _MIN_EXCESS_IN_A_PLANE = 1.3, 3.0


@dataclass(frozen=True)
class LineTest:
    space: Space
    tested: int
    on_lines: int
    by_chance: float
    """The share of rows that the control puts on lines."""
    is_found: bool

    @property
    def excess(self) -> float:
        return self.on_lines / self.tested - self.by_chance


def detect_lines(points: Floats, space: Space, rng: np.random.Generator) -> LineTest:
    """Tests the class, then ever thinner samples of it, since crowded rows are too close to show a direction."""
    points = points[rng.permutation(len(points))]
    is_new = _holds_new_value(points[:, : space.axes])
    # Rounding blurs short offsets, and long ones are scarce.
    lengths = [times * min_separation(space.axes) for times in ((1, 2) if space.coarseness > _COARSE else (2,))]
    stages = [(len(points), _ROWS_SCREENED)] * (len(points) > _ROWS_SCREENED) + [(len(points), _ROWS_TESTED)]
    while stages[-1][0] >= _THINNING * _MIN_AFTER_THINNING:
        stages.append((stages[-1][0] // _THINNING, _ROWS_TESTED))
    of_all_rows = []
    for size, rows in stages:
        tests = [_test(points[:size], is_new[: min(size, rows)], *way) for way in product(space.views(), lengths)]
        best = max(tests, key=lambda test: (test.is_found, test.excess))
        if best.is_found and (rows == _ROWS_TESTED or best.excess > _OBVIOUS_EXCESS):
            return best
        of_all_rows += tests[:1] if size == len(points) else []
    return replace(of_all_rows[-1], is_found=False)


def _test(points: Floats, is_new: Mask, space: Space, shortest: float) -> LineTest:
    """A row is on a line if two of its offsets are opposite. The control takes one of the two from a donor nearby.

    That row has the same grid, density and ties between columns, so whatever these put on lines counts on both sides.
    The first rows are tested, as many as `is_new` describes.
    """
    around = space.neighbours(points[: len(is_new)], points, _CONTROL_RANK)
    around, donors = around[:, : _NEIGHBOURS + 1], around[:, -_CONTROLS:]
    distinct, places = np.unique(donors, return_inverse=True)
    around_donors = space.neighbours(points[distinct], points, _NEIGHBOURS + 1)[places.reshape(donors.shape)]
    points = points[:, : space.axes]
    on_lines = by_chance = 0
    for block in block_slices(len(around), _NEIGHBOURS * max(_NEIGHBOURS, space.axes)):
        rows = np.arange(len(around))[block]
        offsets = Offsets(points[around[block]] - points[rows, None], shortest)
        on_lines += _count_lines(offsets, offsets, is_new[rows])
        for donor, theirs in zip(donors[block].T, around_donors[block].transpose(1, 0, 2), strict=True):
            control = _control_offsets(points[theirs] - points[donor, None], points[rows] - points[donor])
            by_chance += _count_lines(offsets, Offsets(control, shortest), is_new[rows])
    tested, controls = len(around), donors.size
    p_value = stats.hypergeom.sf(on_lines - 1, tested + controls, on_lines + by_chance, tested)
    least = _MIN_EXCESS if space.axes > MIN_AXES else _MIN_EXCESS_IN_A_PLANE
    is_found = p_value < _SIGNIFICANCE and on_lines / tested > least * by_chance / controls
    return LineTest(space, tested, on_lines, by_chance / controls, bool(is_found))


def _control_offsets(vectors: Floats, way_back: Floats) -> Floats:
    """The donor's offsets, less those that end near the tested row: they oppose its own, whatever the data."""
    misses = vectors - way_back[:, None]
    vectors[np.einsum("pnd,pnd->pn", misses, misses) < np.einsum("pd,pd->p", way_back, way_back)[:, None] / 9] = 0
    return vectors


def _holds_new_value(points: Floats) -> Mask:
    """Interpolation makes new values. One that recurs, though the values beside it are unused, belongs to a grid."""
    is_new = np.zeros(len(points), dtype=bool)
    for column in points.T:
        values, places, uses = np.unique(column, return_inverse=True, return_counts=True)
        gaps = np.diff(values, prepend=-np.inf, append=np.inf)
        is_new |= ((uses == 1) | (np.minimum(gaps[:-1], gaps[1:]) < _STEPS_BESIDE))[places]
    return is_new


def _count_lines(offsets: Offsets, others: Offsets, is_counted: Mask) -> int:
    """Any three rows that differ in a single column lie on a line, so such a line shows nothing."""
    fits = offsets.opposite(others)
    offset = offsets.vectors[np.arange(len(fits.ends)), fits.ends[:, 0]]
    return int((is_counted & (fits.residual <= _MAX_RESIDUAL) & (np.count_nonzero(offset, axis=1) > 1)).sum())
