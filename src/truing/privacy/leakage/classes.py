"""Everything that the release alone shows about one class."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np

from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.privacy.leakage.attacks import Exposure, expose
from truing.privacy.leakage.controls import Rehearsal, rehearse, would_show
from truing.privacy.leakage.detection import Structure
from truing.privacy.leakage.figures import sketch
from truing.privacy.leakage.order import leading_rows, looks_topped_up, stand_together
from truing.privacy.leakage.point_cloud import MOST_CODES, PointCloud, search
from truing.privacy.leakage.precision import Floats, Indices, Precision
from truing.privacy.leakage.release import Release
from truing.privacy.leakage.smote import NEIGHBOURS, Smote, approximate_recall_bound, recall_bound

_RATIO_IF_UNKNOWN = 3.0
_NEARLY_ALWAYS = 0.95


@dataclass(frozen=True)
class ClassAudit:
    release: Release
    name: str
    seed: int
    cloud: PointCloud | None = None
    structure: Structure | None = None
    exposure: Exposure | None = None
    rehearsal: Rehearsal | None = None
    is_by_order: bool = False
    """Whether the real rows were picked by their place in the file, because rounding blurs the lines."""

    @classmethod
    def of(cls, release: Release, name: str, seed: int) -> Self:
        audit = cls(release, name, seed)
        if (found := search(release.values[audit.rows], audit.random("search"))) is None:
            return audit
        cloud, structure = found
        exposure = expose(cloud.points, cloud.space, cloud.repeated) if structure.is_found else None
        audit = replace(audit, cloud=cloud, structure=structure, exposure=exposure)
        if exposure is None or not cloud.space.is_rounded:
            return audit
        rehearsal = rehearse(cloud, exposure, audit.ratio or _RATIO_IF_UNKNOWN, audit.random("rehearsal"))
        leading = leading_rows(release.classes).get(name)
        if leading and rehearsal.right <= _NEARLY_ALWAYS * max(rehearsal.claimed, rehearsal.planted):
            picked = np.flatnonzero(cloud.rows < leading)
            exposure = Exposure(True, picked, exposure.rebuilt[:0], exposure.lines, leading)
            return replace(audit, exposure=exposure, is_by_order=True)
        return replace(audit, rehearsal=rehearsal)

    @property
    def rows(self) -> Indices:
        return self.release.classes[self.name]

    @property
    def ratio(self) -> float | None:
        """New rows for each real one."""
        if self.exposure is None or not self.exposure.originals:
            return None
        return (len(self.rows) - len(self.exposure.picked)) / self.exposure.originals

    @property
    def records(self) -> Floats:
        """The exposed records, in the release's numeric columns."""
        width = len(self.release.columns)
        if self.cloud is None or self.exposure is None:
            return np.empty((0, width))
        picked = self.release.values[self.rows[self.cloud.rows[self.exposure.picked]]]
        rebuilt = self.cloud.values(self.exposure.rebuilt, width)
        return np.concatenate([picked, np.where(np.isnan(rebuilt), self.release.values[self.rows[0]], rebuilt)])

    @property
    def categories(self) -> list[str]:
        """The columns that SMOTE does not interpolate, so that a rebuilt record has only its neighbours' values."""
        release, tested = self.release, self.cloud.tested if self.cloud else ()
        amounts = release.table.frame.iloc[self.rows].nunique()
        numbers = [name for index, name in enumerate(release.columns) if index in tested or amounts[name] > MOST_CODES]
        varied = amounts.index[amounts.between(2, len(self.rows) / 2)]
        return [name for name in varied if name not in (*numbers, *release.table.identifiers)]

    def random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, self.name, purpose))

    def evidence(self) -> Row:
        """Counts only: neither the values of a record nor its place in the file may be stored."""
        release, cloud, structure = self.release, self.cloud, self.structure
        row: Row = {"name": self.name, "rows": len(self.rows), "is_oversampled": self.exposure is not None}
        if self.name == next(iter(release.classes)):
            row["file"] = release.evidence()
        if cloud and structure:
            row |= {
                "columns": [release.columns[index] for index in cloud.tested],
                "incomplete": self.rows[cloud.incomplete].tolist(),
                "distinct": len(cloud.points),
                "tested": structure.tested,
                "on_lines": structure.on_lines,
                "by_chance": structure.by_chance,
            }
        if cloud and self.exposure is not None:
            return row | self._exposed(cloud, self.exposure)
        leading = leading_rows(release.classes)
        tested = [release.precisions[index] for index in cloud.tested] if cloud else release.precisions
        return row | {
            "precision": _usual(tested),
            "would_show": bool(tested)
            and would_show(release.values[self.rows], release.precisions, self.random("planted")),
            "topped_up_from": leading[self.name] if looks_topped_up(self.name, leading, release.classes) else None,
        }

    def _exposed(self, cloud: PointCloud, exposure: Exposure) -> Row:
        row: Row = {
            "precision": _usual(cloud.precisions),
            "is_mixed": exposure.is_mixed,
            "picked": len(exposure.picked),
            "rebuilt": len(exposure.rebuilt),
            "guessed_columns": self.categories if len(exposure.rebuilt) else [],
            "lines": len(exposure.lines),
            "originals": round(exposure.originals),
            "ratio": self.ratio,
            "order_tells": self.is_by_order or stand_together(exposure.picked, cloud.rows),
            "is_by_order": self.is_by_order,
            "rehearsal": asdict(self.rehearsal) if self.rehearsal else None,
            "sketch": sketch(cloud, exposure, self.random("sketch")),
        }
        if self.ratio and len(exposure) > NEIGHBOURS:
            mutual = Smote(exposure.records(cloud.points) * cloud.space.weights).mutual_share
            row["recall_bound"] = recall_bound(row["originals"], len(self.rows) - row["picked"], mutual)
            row["approximate_recall_bound"] = approximate_recall_bound(self.ratio)
        return row


def _usual(precisions: list[Precision]) -> str:
    return Counter(map(str, precisions)).most_common(1)[0][0] if precisions else "no numbers"
