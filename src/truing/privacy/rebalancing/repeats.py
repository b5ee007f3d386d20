"""Refusing a table in which one person shapes many rows, which multiplies their epsilon and flatters the scores."""

from collections.abc import Iterator

from truing.core.errors import InputError
from truing.core.wording import count
from truing.data.tables import Table
from truing.data.tables.identifiers import person_key
from truing.privacy.disclosure.repeats import has_near_repeats, repeat_counts
from truing.privacy.leakage.class_audit import ClassAudit
from truing.privacy.leakage.release import Release, is_nearly_balanced
from truing.privacy.leakage.row_order import leading_rows, looks_topped_up
from truing.privacy.rebalancing.split import MAX_CLASSES

_LEVEL = 0.9
_MAX_LABELS_TRIED = 3


def refuse_oversampled(table: Table, label: str | None, seed: int) -> None:
    for column in _balanced_columns(table, label):
        release = Release(table, column)
        for name in release.classes if release.columns else ():
            if len(ClassAudit.of(release, name, seed).records):
                raise InputError(
                    f"{table.name} has already been oversampled with SMOTE, in the class {name}. One person then "
                    "shapes many rows, which voids the privacy guarantee and flatters the scores. Give the real table."
                )


def refuse_repeated_people(table: Table, label: str | None) -> None:
    """For a guarantee that covers one row."""
    if key := person_key(table.frame):
        most = table.frame[key].value_counts().max()
        raise InputError(
            f"{table.name}: one {key} has up to {most:,} rows, and would get {most:,} times the epsilon. "
            f"Add --person-id {key}, so that each person counts once."
        )
    fix = "Give the table with each person once, or name the column that tells people apart with --person-id."
    if (counts := repeat_counts(table)).max() > 1:
        raise InputError(
            f"{table.name} repeats {count(int((counts > 1).sum()), 'distinctive row')}, up to {counts.max():,} times. "
            f"That person would get {counts.max():,} times the epsilon. {fix}"
        )
    for column in _balanced_columns(table, label):
        classes = Release(table, column).classes
        for name in (leading := leading_rows(classes)):
            if looks_topped_up(name, leading, classes):
                raise InputError(
                    f"{table.name} ends in a block that brings the class {name} level, as an oversampler leaves it. "
                    f"One person then shapes many rows, and gets many times the epsilon. {fix}"
                )
    if has_near_repeats(table):
        raise InputError(
            f"{table.name} has many rows that are nearly alike, as one person's visits are. "
            f"That person would get the epsilon once for each. {fix}"
        )


def refuse_split_people(table: Table, person_id: str) -> None:
    """For a guarantee that covers one value of `person_id`, which may be a visit's number and not a person's."""
    if (key := person_key(table.frame)) and (most := table.frame.groupby(key)[person_id].nunique().max()) > 1:
        raise InputError(
            f"{table.name}: one {key} has up to {most:,} values of {person_id}, and would get {most:,} times the "
            f"epsilon. Give --person-id {key}, or remove that column if it does not tell people apart."
        )


def _balanced_columns(table: Table, label: str | None) -> Iterator[str]:
    """The label, if it may have been balanced. Without one, the last few columns whose values are about level."""
    if label:
        largest, second, *_ = table.frame[label].value_counts()
        yield from [label] * is_nearly_balanced(second, largest)
        return
    sizes = {name: values.value_counts() for name, values in table.frame.items()}
    most = min(MAX_CLASSES, len(table.frame) / 2)
    level = [name for name, one in sizes.items() if 1 < len(one) <= most and one.iloc[1] > _LEVEL * one.iloc[0]]
    yield from level[-_MAX_LABELS_TRIED:]
