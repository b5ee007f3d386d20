"""Comparing a release with the real rows: the attacks' precision and recall, and leaks that need no SMOTE."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.wording import listed
from truing.data.cells import column_key
from truing.data.tables import read_table
from truing.privacy.leakage import baselines
from truing.privacy.leakage.class_audit import ClassAudit
from truing.privacy.leakage.collinearity import fit_segments, min_separation
from truing.privacy.leakage.coordinates import MIN_AXES, closest, nearest
from truing.privacy.leakage.matching import match_records, match_tolerance
from truing.privacy.leakage.point_cloud import impute_means
from truing.privacy.leakage.precision import Floats, Mask
from truing.privacy.leakage.release import Release
from truing.privacy.leakage.smote import NEIGHBOURS

_ROWS_SAMPLED = 600
_REAL_ROWS_TRIED = 64
_STEPS_MOVED = 2.0
_STEP_TOLERANCE = 0.6  # A copy is off by half a step at most, and the next value on the grid by a whole one.
_SPREAD_TOLERANCE = 1e-9


@dataclass(frozen=True)
class GroundTruth:
    fingerprint: str
    rows: Release = field(compare=False)

    @classmethod
    def read(cls, source: Any, label: str | None) -> Self:
        table = read_table(source)
        return cls(table.fingerprint(), Release(table, label))

    def shared_columns(self, release: Release) -> dict[int, int]:
        """For each numeric column of the release that the true rows have too, its index among theirs."""
        keys = {column_key(name): index for index, name in enumerate(self.rows.columns)}
        keys |= {name: index for index, name in enumerate(self.rows.columns)}
        places = (keys.get(name, keys.get(column_key(name))) for name in release.columns)
        return {index: place for index, place in enumerate(places) if place is not None}

    def require_match(self, release: Release) -> None:
        ours, theirs = self.rows.table.name, release.table.name
        fix = "Give --real the table that the release was made from."
        if not self.shared_columns(release):
            raise InputError(f"{ours} has none of the numeric columns of {theirs}, such as {release.columns[0]}. {fix}")
        if not self.rows.classes.keys() & release.classes.keys():
            names = [listed(list(side.classes)[:4]) for side in (self.rows, release)]
            raise InputError(f"{ours} has the classes {names[0]}, and {theirs} has {names[1]}. {fix}")

    def rare_classes(self) -> list[str]:
        """All but the largest: those that an oversampler would have drawn from."""
        return sorted(self.rows.classes, key=lambda name: -len(self.rows.classes[name]))[1:] or list(self.rows.classes)


class ClassComparison:
    """One class in the release and in the true rows, in the numeric columns that both have."""

    def __init__(self, truth: GroundTruth, audit: ClassAudit) -> None:
        shared = truth.shared_columns(audit.release)
        self._audit = audit
        self._columns = list(shared)
        self._positions = truth.rows.classes[audit.name]
        everyone = truth.rows.values[:, list(shared.values())]
        complete = impute_means(everyone)
        self._centre, spreads = complete.mean(axis=0), complete.std(axis=0)
        self._spreads = np.where(spreads > 0, spreads, 1)
        self._released = audit.release.values[audit.rows][:, self._columns]
        steps = np.array([audit.release.precisions[index].step for index in self._columns]) / self._spreads
        self._same = np.maximum(_STEP_TOLERANCE * steps, _SPREAD_TOLERANCE)
        self._real = self._with_imputed_cells(everyone[self._positions])
        self.real = self._scaled(self._real)
        self.rest = self._scaled(np.delete(complete, self._positions, axis=0))
        """The true rows of all other classes."""

    def evidence(self) -> Row:
        audit, real, released, same = self._audit, self.real, self._scaled(self._released), self._same
        is_new = ~_has_copy(released, real, same)
        # Sorted, so that the seeded samples below do not depend on the order of the file.
        new = audit.rng("new rows").permutation(np.unique(released[is_new], axis=0))
        row: Row = {
            "name": audit.name,
            "positions": self._positions.tolist(),
            "copied": _has_copy(real, released, same).tolist(),
            **self._recovered(),
        }
        if len(real) <= NEIGHBOURS:
            return row
        rng = audit.rng("baselines")
        return row | {
            "nearer": self._nearer_than_peers(real, released).tolist(),
            **self._interpolated(real),
            **baselines.naive_distinguishing(real, new, rng),
            **baselines.closest_records(real, new),
            **baselines.linkability(real, new, rng),
        }

    def _scaled(self, values: Floats) -> Floats:
        return np.nan_to_num((values - self._centre) / self._spreads)

    def _with_imputed_cells(self, real: Floats) -> Floats:
        """SMOTE takes no gaps, so they were filled first. A row that matches in its other cells shows with what."""
        audit, cloud, real = self._audit, self._audit.cloud, real.copy()
        candidates, margins = self._released, self._same * self._spreads
        if cloud and len(audit.records):
            tolerances = dict(zip(cloud.tested, match_tolerance(cloud.space), strict=True))
            candidates = audit.records[:, self._columns]
            margins = np.array([tolerances.get(index, np.inf) for index in self._columns])
        is_known = np.isfinite(real)
        for pattern in np.unique(is_known[~is_known.all(axis=1)], axis=0):
            rows, used = np.flatnonzero((is_known == pattern).all(axis=1)), pattern & np.isfinite(margins)
            if used.sum() >= MIN_AXES:
                match = candidates[closest(*(self._scaled(side)[:, used] for side in (real[rows], candidates)))[0]]
                is_same = (np.abs(match - real[rows]) <= margins)[:, used].all(axis=1)
                real[rows] = np.where(is_same[:, None] & ~pattern, match, real[rows])
        return real

    def _recovered(self) -> Row:
        """Scored in the tested columns, against distinct rows. The control claims as many rows at random."""
        audit, cloud = self._audit, self._audit.cloud
        if cloud is None or audit.result is None:
            return {"exposed": [False] * len(self._real), "distinct": _is_first(self.real).tolist()}
        axes = [axis for axis, index in enumerate(cloud.tested) if index in self._columns]
        if not axes:
            raise InputError(
                f"--real lacks the columns in which the lines lie, such as {audit.release.columns[cloud.tested[0]]}. "
                "Give it the table that the release was made from."
            )
        tested, margin = cloud.tested[axes], match_tolerance(cloud.space)[axes]
        real = impute_means(self._real[:, [self._columns.index(index) for index in tested]])
        guesses = cloud.space.values(audit.rng("guesses").permutation(cloud.points)[: len(audit.result)])
        is_first = _is_first(real)
        return {
            "claimed": len(audit.result),
            "exposed": match_records(audit.records[:, tested], real, margin).tolist(),
            "distinct": is_first.tolist(),
            "guessed": int(match_records(guesses[:, axes], real, margin)[is_first].sum()),
        }

    def _nearer_than_peers(self, real: Floats, released: Floats) -> Floats:
        """Membership inference on the release as it is. For each real row: is it nearer than the other real rows are?

        The attacker keeps as many rows as a real row has peers, the exposed records first. Fresh rows from the same
        population would win half of these contests, and a release that holds or gives away its sources wins all.
        """
        rng = self._audit.rng("membership")
        rows = rng.permutation(released[np.lexsort(released.T)])
        known = np.concatenate([self._scaled(self._audit.records[:, self._columns]), rows])[: len(real) - 1]
        peers = rng.permutation(len(real))[: len(known) + 1]
        two = peers[nearest(real, real[peers], 2)]
        peer = np.where(two[:, 0] == np.arange(len(real)), two[:, 1], two[:, 0])
        lead = np.linalg.norm(real - real[peer], axis=1) - closest(real, known)[1]
        return np.where(np.abs(lead) <= _SPREAD_TOLERANCE, 0.5, lead > 0)

    def _interpolated(self, real: Floats) -> Row:
        """Whether new rows lie between two real ones. With the ends known, this shows at any ratio.

        In few or coarse columns most rows lie between some two others. So the control is the greater of two shares:
        that of the real rows themselves, and that of the new rows once they are moved off any line.
        """
        cloud = self._audit.cloud
        if cloud is None or not set(cloud.tested) <= set(self._columns):
            return {}
        values = np.tile(cloud.space.origin, (len(real), 1))
        for place, index in enumerate(cloud.columns):
            if index in self._columns:
                values[:, place] = (real * self._spreads + self._centre)[:, self._columns.index(index)]
        ends, axes = cloud.space.points(values), cloud.space.axes
        rows = self._audit.rng("interpolated").permutation(cloud.points)[:_ROWS_SAMPLED]
        rows = rows[closest(rows[:, :axes], ends[:, :axes])[1] > min_separation(axes)]
        rng = self._audit.rng("interpolated by chance")
        moved = rows + _STEPS_MOVED * rng.normal(size=rows.shape) * (np.arange(rows.shape[1]) < axes)

        def between(points: Floats) -> list[bool]:
            # A real row is no end of its own segment, as it has no direction from itself.
            fits = (fit_segments(points, ends, view, _REAL_ROWS_TRIED).holds for view in cloud.space.views())
            return max(fits, key=np.sum).tolist()

        if not len(rows):
            return {}
        controls = between(rng.permutation(ends)[:_ROWS_SAMPLED]), between(moved)
        return {"interpolated": between(rows), "interpolated_by_chance": max(controls, key=np.mean)}


def _has_copy(rows: Floats, others: Floats, same: Floats) -> Mask:
    return np.asarray((np.abs(rows - others[closest(rows, others)[0]]) <= same).all(axis=1))


def _is_first(rows: Floats) -> Mask:
    return np.isin(np.arange(len(rows)), np.unique(rows, axis=0, return_index=True)[1])
