"""The `smote-leakage` check: what it reads, what it measures, and in which order."""

import os
from dataclasses import dataclass
from functools import cache, cached_property, partial

from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Evidence, Row, Trial
from truing.core.files import user_path
from truing.core.implementations import CheckImpl
from truing.core.scope import Scope
from truing.core.scorecard import Scorecard
from truing.core.subjects import Work
from truing.core.wording import count
from truing.data.tables import Table
from truing.privacy.leakage import records
from truing.privacy.leakage.class_audit import ClassAudit
from truing.privacy.leakage.ground_truth import ClassComparison, GroundTruth
from truing.privacy.leakage.membership import MIN_REAL_ROWS, ShadowModels
from truing.privacy.leakage.metrics import evaluate_release
from truing.privacy.leakage.release import Release
from truing.privacy.leakage.settings import SmoteLeakage

_TARGETS, _QUICK_TARGETS = 10, 4


@dataclass(frozen=True)
class _Named:
    id: str


class _Audits:
    """A cache of each class's audit, since the stored evidence holds no values."""

    def __init__(self, release: Release, seed: int) -> None:
        self.release = release
        self.of = cache(partial(ClassAudit.of, release, seed=seed))

    @cached_property
    def records(self) -> bytes:
        return records.as_csv(self.release, map(self.of, self.release.classes))


class LeakageCheckImpl(CheckImpl):
    def __init__(self, settings: SmoteLeakage, scope: Scope) -> None:
        self._label = settings.label
        self._may_be_smote = settings.may_be_smote
        self._scope = scope
        self._targets = min(scope.limit or _TARGETS, _QUICK_TARGETS if scope.quick else _TARGETS)
        self._records_path = user_path(settings.save_records) if settings.save_records else None
        self._admitted: list[_Audits] = []
        self._truth: GroundTruth | None = None
        if self._records_path:
            records.validate_path(self._records_path)
        if self._records_path and scope.is_comparing:
            raise InputError(
                "--save-records takes the records of one table, and this run compares two. Audit each alone."
            )
        if settings.real is not None:
            self._truth = scope.read("real", settings.real, lambda source: GroundTruth.read(source, settings.label))

    def admit(self, table: Table) -> dict[str, Work]:
        release = Release(table, self._label)
        release.require_testable()
        audits = _Audits(release, self._scope.seed)
        # A release of new rows alone has one class. Any other such table was more likely given the wrong label.
        if len(release.classes) == 1 and audits.of(name := next(iter(release.classes))).result is None:
            raise NotApplicable(
                f"{table.name}: the column {release.label} holds only one class, {name}, and its rows show no SMOTE "
                "structure at this precision. Give --label the class column, or the table with all its classes."
            )
        if self._truth:
            self._truth.require_match(release)
        self._admitted.append(audits)
        if self._records_path and os.path.lexists(self._records_path):
            records.refuse_other_content(self._records_path, audits.records)
        return {}

    def measure(self, table: Table, evidence: Evidence) -> None:
        known = (audits for audits in self._admitted if audits.release.table is table)
        audits = next(known, None) or _Audits(Release(table, self._label), self._scope.seed)
        classes = [_Named(name) for name in audits.release.classes]
        evidence.collect("classes", classes, lambda batch: [audits.of(batch[0].id).evidence()], batch_size=1)
        if self._records_path:
            records.save(self._records_path, audits.records)
            saved = sum(len(audits.of(name).records) for name in audits.release.classes)
            self._scope.note(f"Wrote {count(saved, 'recovered record')} to {self._records_path}. Keep it private.")
        if self._truth and self._truth.shared_columns(audits.release):
            self._compare(self._truth, audits, evidence)

    def judge(self, trial: Trial, card: Scorecard) -> str:
        return evaluate_release(trial.evidence, card, may_be_smote=self._may_be_smote)

    def _compare(self, truth: GroundTruth, audits: _Audits, evidence: Evidence) -> None:
        stored = evidence.rows("classes")
        oversampled = [name for name, row in stored.items() if row["is_oversampled"]]
        names = [name for name in oversampled or truth.rare_classes() if name in truth.rows.classes and name in stored]
        evidence.collect(
            "truth",
            [_Named(name) for name in names],
            lambda batch: [ClassComparison(truth, audits.of(batch[0].id)).evidence()],
            batch_size=1,
            label="comparison with the true rows",
        )
        # Shadow runs of SMOTE say nothing about a table that was made in some other way.
        for name in (name for name in names if name in oversampled):
            self._infer_membership(ClassComparison(truth, audits.of(name)), stored[name], evidence)

    def _infer_membership(self, comparison: ClassComparison, row: Row, evidence: Evidence) -> None:
        real = comparison.real
        if len(real) < MIN_REAL_ROWS:
            return
        ratio = row["rows"] / len(real) - row["is_mixed"]
        shadow_models = ShadowModels(row["name"], real, comparison.rest, ratio, self._targets, self._scope.seed)
        evidence.collect(
            "output-membership",
            shadow_models.targets,
            lambda batch: map(shadow_models.attack_output, batch),
            batch_size=1,
            label="membership, from SMOTE's output",
        )
        evidence.collect(
            "classifier-membership",
            shadow_models.targets,
            shadow_models.attack_classifiers,
            batch_size=len(shadow_models.targets),
            label="membership, from a classifier",
        )
