"""The rows of one class as points, and the choice of the columns in which to look for lines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from truing.core.scorecard import MAX_UNSCORED
from truing.privacy.leakage.coordinates import MIN_AXES, Space
from truing.privacy.leakage.detection import LineTest, detect_lines
from truing.privacy.leakage.precision import Floats, Indices, Precision

MIN_ROWS = 12
MAX_CODES = 10
"""A column of whole numbers with no more values than this may hold categories, which SMOTE-NC copies."""
_MAX_LEVELS = 4  # Interpolation makes new values, so a column with so few has seen next to none.
_AMPLE_AXES = 3
_NEARLY_ALL = 0.95
# Steps that would cover noise which the digits do not show, as shares of the spread.
_NOISE_STEPS = (2e-4, 6e-4, 2e-3, 6e-3, 2e-2, 6e-2)
_NOISE_PROBES = (2e-4, 6e-3, 6e-2)
_MOST_LINES, _WELL_ABOVE = 0.9, 2.0
_TOO_COARSE_FOR_A_PLANE = 0.02  # Nearly every row then lies between some two others.
_FINE_ENOUGH_FOR_FEWER_AXES = 2e-3


@dataclass(frozen=True)
class PointCloud:
    columns: Indices
    """The column behind each coordinate. Those that are tested for lines come first."""
    precisions: list[Precision]
    """Of the tested columns."""
    space: Space
    points: Floats
    """Distinct and sorted, so that nothing depends on the order of the file."""
    rows: Indices
    """The first row that holds each point."""
    repeated: Indices
    """The points that several rows hold."""
    incomplete: Indices
    """The rows left out for a missing value."""

    @property
    def tested(self) -> Indices:
        return self.columns[: self.space.axes]

    def values(self, points: Floats, width: int) -> Floats:
        """Points as rows of the table's `width` numeric columns. A column without a coordinate is missing."""
        values = np.full((len(points), width), np.nan)
        values[:, self.columns] = self.space.values(points)
        return values


def search_lines(values: Floats, rng: np.random.Generator) -> tuple[PointCloud, LineTest] | None:
    """Tests a class for SMOTE's lines. None if it has too few rows, or too few columns that could show any."""
    first = None
    for cloud in _candidate_clouds(values):
        line_test = detect_lines(cloud.points, cloud.space, rng)
        if first and line_test.is_found and cloud.precisions[0].is_noisy:
            cloud, line_test = _fit_noise(values, first[0], rng) or first
        if line_test.is_found:
            return replace(cloud, space=line_test.space), line_test
        first = first or (cloud, line_test)
    return first


def impute_means(values: Floats) -> Floats:
    """`values` with each gap set to its column's mean."""
    known = np.isfinite(values)
    return np.where(known, values, np.where(known, values, 0).sum(axis=0) / np.maximum(1, known.sum(axis=0)))


def count_distinct(column: Floats) -> int:
    return len(np.unique(column[np.isfinite(column)]))


def _candidate_clouds(values: Floats) -> Iterator[PointCloud]:
    """The columns as they look, then as they may be: with noise below their digits, or with one added after SMOTE."""
    precisions = _testable_columns(values)
    if (whole := _build_cloud(values, precisions)) is None:
        return
    yield whole
    columns = list(precisions)
    yield from _noisy_clouds(values, whole, _NOISE_PROBES)
    if len(columns) <= _AMPLE_AXES or whole.space.coarseness > _FINE_ENOUGH_FOR_FEWER_AXES:
        return
    half = len(columns) // 2
    for left_out in [columns[half:], columns[:half]] if half >= _AMPLE_AXES else [[column] for column in columns]:
        cloud = _build_cloud(values, {column: precisions[column] for column in columns if column not in left_out})
        # If rows merge, the columns left out were what set new rows apart from real ones.
        if cloud and len(cloud.points) >= _NEARLY_ALL * len(whole.points):
            yield cloud


def _noisy_clouds(values: Floats, whole: PointCloud, shares: Sequence[float]) -> Iterator[PointCloud]:
    for share in (share for share in shares if share > 2 * whole.space.coarseness):
        steps = np.maximum(whole.space.units, share * whole.space.spreads)
        noisy = {column: Precision(float(steps[axis]), is_noisy=True) for axis, column in enumerate(whole.tested)}
        yield from filter(None, [_build_cloud(values, noisy)])


def _fit_noise(values: Floats, whole: PointCloud, rng: np.random.Generator) -> tuple[PointCloud, LineTest] | None:
    """One step above the finest that shows most lines: noise has tails, and a row off its line is taken for real."""
    tests = [(one, detect_lines(one.points, one.space, rng)) for one in _noisy_clouds(values, whole, _NOISE_STEPS)]
    # Thick lines also hold the rows of tied columns, a little more often than the control's.
    found = [(cloud, test) for cloud, test in tests if test.is_found and test.excess > _WELL_ABOVE * test.by_chance]
    most = max((test.excess for _, test in found), default=0)
    ample = [pair for pair in found if pair[1].excess >= _MOST_LINES * most]
    return ample[:2][-1] if ample else None


def _testable_columns(values: Floats) -> dict[int, Precision]:
    distinct_counts = [count_distinct(column) for column in values.T]
    varied = {
        index: Precision.of(values[:, index]) for index, amount in enumerate(distinct_counts) if amount > _MAX_LEVELS
    }
    gaps = ~np.isfinite(values)
    while varied and gaps[:, list(varied)].any(axis=1).mean() > MAX_UNSCORED:
        del varied[max(varied, key=lambda index: gaps[:, index].sum())]
    fractional = {index: precision for index, precision in varied.items() if not precision.is_whole}
    if len(fractional) >= _AMPLE_AXES:
        return fractional
    return {index: varied[index] for index in varied if index in fractional or distinct_counts[index] > MAX_CODES}


def _build_cloud(values: Floats, precisions: Mapping[int, Precision]) -> PointCloud | None:
    if len(precisions) < MIN_AXES:
        return None
    tested = list(precisions)
    is_complete = np.isfinite(values[:, tested]).all(axis=1)
    rows = np.flatnonzero(is_complete)
    _, firsts, uses = np.unique(values[rows][:, tested], axis=0, return_index=True, return_counts=True)
    rows = rows[firsts]
    if len(rows) < MIN_ROWS:
        return None
    others = [
        index for index in range(values.shape[1]) if index not in precisions and count_distinct(values[:, index]) > 1
    ]
    columns = np.array(tested + others)
    distinct = impute_means(values[np.ix_(rows, columns)])
    space = Space.of(distinct, list(precisions.values()))
    if space.axes == MIN_AXES and space.coarseness > _TOO_COARSE_FOR_A_PLANE:
        return None
    repeated, incomplete = np.flatnonzero(uses > 1), np.flatnonzero(~is_complete)
    return PointCloud(columns, list(precisions.values()), space, space.points(distinct), rows, repeated, incomplete)
