"""The `rebalance` repair: holds some rows out, and makes weights or a private table from the rest."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from truing.core.components import Check
from truing.core.errors import InputError, NotApplicable
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.wording import count, flag, some
from truing.data.tables import Table
from truing.privacy.leakage.release import Release
from truing.privacy.leakage.settings import SmoteLeakage
from truing.privacy.rebalancing.release import PrivateRelease, read_confirmed_bounds
from truing.privacy.rebalancing.repeats import refuse_oversampled, refuse_repeated_people, refuse_split_people
from truing.privacy.rebalancing.settings import Classifier, Rebalance, ReleaseDisclosure, ReleaseLeakage
from truing.privacy.rebalancing.split import Split, class_sizes, identify_rows, split_table
from truing.privacy.rebalancing.weights import write_weights


class RebalanceRepairImpl(RepairImpl):
    def __init__(self, settings: Rebalance, table: Table, scope: Scope) -> None:
        label, person_id = (
            None if name is None else table.column(name) for name in (settings.label, settings.person_id)
        )
        if label and person_id == label:
            raise InputError(f"--label and --person-id both name {label}. Give the column that tells people apart.")
        if label:
            class_sizes(table, label)
        refuse_oversampled(table, label, scope.seed)
        self._scope, self._person_id = scope, person_id
        self._split: Split | None = None
        self._release: PrivateRelease | None = None
        for note in table.notes:
            scope.note(note)
        if settings.epsilon is None:
            assert label
            self._split = split_table(table, label, _features(table, label, person_id, scope), person_id, scope.seed)
        else:
            if person_id:
                refuse_split_people(table, person_id)
            else:
                refuse_repeated_people(table, label)
            bounds = read_confirmed_bounds(settings.bounds, table, label, person_id, scope)
            features = [name for name in bounds.columns if name != label]
            self._split = split_table(table, label, features, person_id, scope.seed) if label else None
            rows = self._split.training if self._split else identify_rows(table, features, person_id, scope.seed)
            named = settings.model_copy(update={"label": label, "person_id": person_id})
            self._release = PrivateRelease(table, rows, bounds, named, scope)
        if split := self._split:
            if unlabelled := len(table.frame) - len(split.rows):
                scope.note(f"Left out {count(unlabelled, 'row')} in which {label} is empty.")
            scope.note(
                f"The repair saw {len(split.training):,} rows. The other {len(split.held_out):,} only verify it."
            )

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        """The attacks get the real rows to compare with, and the classifier joins them."""
        split, attacks = self._split, [check for check in checks if isinstance(check, SmoteLeakage)]
        for option in Rebalance.sets_itself:
            if any(getattr(check, option) is not None for check in attacks):
                raise InputError(f"{flag(option)} is for auditing a release, and rebalance takes the real table alone.")
        found: list[Check] = []
        if self._release:
            found.append(ReleaseDisclosure(fitted_on=self._release.fitted_on, person_id=self._person_id))
        if split is None:
            return found
        if reason := "Weights add no rows." if self._release is None else _why_untestable(split):
            self._scope.note(f"smote-leakage had nothing to attack. {reason}")
        elif attacks:
            found.append(ReleaseLeakage(label=split.label, real=split.table))
        return [*found, Classifier(split=split)]

    def write(self, table: Table, staging: Path, scratch: Path) -> Artefact:
        if self._release:
            return self._release.write(staging, scratch)
        assert self._split
        return write_weights(self._split, staging)


def _features(table: Table, label: str, person_id: str | None, scope: Scope) -> list[str]:
    others = [name for name in table.frame if name not in (label, person_id)]
    features = [name for name in others if name not in table.identifiers]
    if not features:
        raise InputError(f"{table.name} has no column to learn {label} from, besides identifiers. Add some.")
    if ignored := [name for name in others if name not in features]:
        scope.note(f"The classifier ignores what looks like an identifier: {some(ignored)}.")
    return features


def _why_untestable(split: Split) -> str | None:
    released = replace(split.table, name="The release", frame=split.table.frame[[*split.features, split.label]])
    try:
        Release(released, split.label).require_testable()
    except NotApplicable as reason:
        return str(reason).partition(". ")[0] + "."
    return None
