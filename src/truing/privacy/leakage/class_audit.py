"""The attacks and controls on one class, from the release alone."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np

from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.privacy.leakage.attacks import AttackResult, run_attack
from truing.privacy.leakage.controls import PlantedControl, run_planted_control, would_show
from truing.privacy.leakage.detection import LineTest
from truing.privacy.leakage.figures import project_lines
from truing.privacy.leakage.point_cloud import MAX_CODES, PointCloud, search_lines
from truing.privacy.leakage.precision import Floats, Indices, Precision
from truing.privacy.leakage.release import Release
from truing.privacy.leakage.row_order import are_contiguous, leading_rows, looks_topped_up
from truing.privacy.leakage.smote import NEIGHBOURS, Smote, approximate_recall_bound, recall_bound

_DEFAULT_RATIO = 3.0
_NEARLY_ALWAYS = 0.95


@dataclass(frozen=True)
class ClassAudit:
    release: Release
    name: str
    seed: int
    cloud: PointCloud | None = None
    line_test: LineTest | None = None
    result: AttackResult | None = None
    control: PlantedControl | None = None
    is_by_order: bool = False
    """Whether the real rows were picked by their place in the file, because rounding blurs the lines."""

    @classmethod
    def of(cls, release: Release, name: str, seed: int) -> Self:
        audit = cls(release, name, seed)
        if (found := search_lines(release.values[audit.rows], audit.rng("search"))) is None:
            return audit
        cloud, line_test = found
        result = run_attack(cloud.points, cloud.space, cloud.repeated) if line_test.is_found else None
        audit = replace(audit, cloud=cloud, line_test=line_test, result=result)
        if result is None or not cloud.space.is_rounded:
            return audit
        control = run_planted_control(cloud, result, audit.ratio or _DEFAULT_RATIO, audit.rng("rehearsal"))
        leading = leading_rows(release.classes).get(name)
        if leading and control.right <= _NEARLY_ALWAYS * max(control.claimed, control.planted):
            picked = np.flatnonzero(cloud.rows < leading)
            result = AttackResult(True, picked, result.rebuilt[:0], result.lines, leading)
            return replace(audit, result=result, is_by_order=True)
        return replace(audit, control=control)

    @property
    def rows(self) -> Indices:
        return self.release.classes[self.name]

    @property
    def ratio(self) -> float | None:
        """The oversampling ratio: synthetic rows for each real one."""
        if self.result is None or not self.result.originals:
            return None
        return (len(self.rows) - len(self.result.picked)) / self.result.originals

    @property
    def records(self) -> Floats:
        """The exposed records, in the release's numeric columns."""
        width = len(self.release.columns)
        if self.cloud is None or self.result is None:
            return np.empty((0, width))
        picked = self.release.values[self.rows[self.cloud.rows[self.result.picked]]]
        rebuilt = self.cloud.values(self.result.rebuilt, width)
        return np.concatenate([picked, np.where(np.isnan(rebuilt), self.release.values[self.rows[0]], rebuilt)])

    @property
    def categories(self) -> list[str]:
        """The columns that SMOTE does not interpolate, so that a rebuilt record has only its neighbours' values."""
        release, tested = self.release, self.cloud.tested if self.cloud else ()
        distinct_counts = release.table.frame.iloc[self.rows].nunique()
        numbers = [
            name for index, name in enumerate(release.columns) if index in tested or distinct_counts[name] > MAX_CODES
        ]
        varied = distinct_counts.index[distinct_counts.between(2, len(self.rows) / 2)]
        return [name for name in varied if name not in (*numbers, *release.table.identifiers)]

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, self.name, purpose))

    def evidence(self) -> Row:
        """Counts only: neither the values of a record nor its place in the file may be stored."""
        release, cloud, line_test = self.release, self.cloud, self.line_test
        row: Row = {"name": self.name, "rows": len(self.rows), "is_oversampled": self.result is not None}
        if self.name == next(iter(release.classes)):
            row["file"] = release.evidence()
        if cloud and line_test:
            row |= {
                "columns": [release.columns[index] for index in cloud.tested],
                "incomplete": self.rows[cloud.incomplete].tolist(),
                "distinct": len(cloud.points),
                "tested": line_test.tested,
                "on_lines": line_test.on_lines,
                "by_chance": line_test.by_chance,
            }
        if cloud and self.result is not None:
            return row | self._exposed(cloud, self.result)
        leading = leading_rows(release.classes)
        tested = [release.precisions[index] for index in cloud.tested] if cloud else release.precisions
        return row | {
            "precision": _modal_precision(tested),
            "would_show": bool(tested)
            and would_show(release.values[self.rows], release.precisions, self.rng("planted")),
            "topped_up_from": leading[self.name] if looks_topped_up(self.name, leading, release.classes) else None,
        }

    def _exposed(self, cloud: PointCloud, result: AttackResult) -> Row:
        row: Row = {
            "precision": _modal_precision(cloud.precisions),
            "is_mixed": result.is_mixed,
            "picked": len(result.picked),
            "rebuilt": len(result.rebuilt),
            "guessed_columns": self.categories if len(result.rebuilt) else [],
            "lines": len(result.lines),
            "originals": round(result.originals),
            "ratio": self.ratio,
            "order_tells": self.is_by_order or are_contiguous(result.picked, cloud.rows),
            "is_by_order": self.is_by_order,
            "rehearsal": asdict(self.control) if self.control else None,
            "sketch": project_lines(cloud, result, self.rng("sketch")),
        }
        if self.ratio and len(result) > NEIGHBOURS:
            mutual = Smote(result.records(cloud.points) * cloud.space.weights).mutual_share
            row["recall_bound"] = recall_bound(row["originals"], len(self.rows) - row["picked"], mutual)
            row["approximate_recall_bound"] = approximate_recall_bound(self.ratio)
        return row


def _modal_precision(precisions: list[Precision]) -> str:
    return Counter(map(str, precisions)).most_common(1)[0][0] if precisions else "no numbers"
