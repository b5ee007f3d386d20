"""A table split into its classes and its numeric columns."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from truing.core.errors import InputError, NotApplicable
from truing.core.evidence import Row
from truing.core.wording import count, listed
from truing.data.tables import Table
from truing.privacy.leakage.point_cloud import MIN_ROWS
from truing.privacy.leakage.precision import Floats, Indices, Precision

_MAX_CLASSES = 100
_MAX_SUGGESTED = 5
_MAX_IMBALANCE = 5  # Oversampling is hardly ever stopped while the largest class is this many times another.


class Release:
    def __init__(self, table: Table, label: str | None) -> None:
        if label is None:
            raise NotApplicable(
                f"smote-leakage needs --label, the class column of {table.name}.{_suggest_labels(table)}"
            )
        self.table = table
        self.label = table.column(label)
        frame = table.frame
        codes, names = pd.factorize(frame[self.label])
        if not len(names):
            raise InputError(f"{table.name}: the column {self.label} is empty. Give --label the class column.")
        if len(names) > min(_MAX_CLASSES, max(MIN_ROWS, len(frame) / 2)):
            raise InputError(
                f"{table.name}: the column {self.label} has {len(names):,} different values, too many to be classes. "
                f"Give --label the class column.{_suggest_labels(table)}"
            )
        self.classes: dict[str, Indices] = dict(
            sorted((_class_name(name), np.flatnonzero(codes == code)) for code, name in enumerate(names))
        )
        self.unlabelled: Indices = np.flatnonzero(codes < 0)
        self.columns: list[str] = [
            name for name in frame.select_dtypes(["number", "bool"]) if name not in (self.label, *table.identifiers)
        ]

    @cached_property
    def values(self) -> Floats:
        values = self.table.frame[self.columns].to_numpy(dtype=float, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    @cached_property
    def precisions(self) -> list[Precision]:
        return [Precision.of(column) for column in self.values.T]

    def evidence(self) -> Row:
        table = self.table
        return {
            "identifiers": [name for name in table.identifiers if name != self.label],
            "hidden": list(table.hidden),
            "notes": list(table.notes),
            "unlabelled": self.unlabelled.tolist(),
        }

    def require_testable(self) -> None:
        name = self.table.name
        if not self.columns:
            raise NotApplicable(
                f"{name} has no numeric column besides its label and identifiers, and SMOTE's lines lie in numbers. "
                "If a column should be numeric, take the text out of it."
            )
        if (largest := max(map(len, self.classes.values()))) < MIN_ROWS:
            raise NotApplicable(
                f"{name} has too few rows: its largest class has {count(largest, 'row')}, and telling lines from "
                f"chance takes at least {MIN_ROWS}. Give the whole table."
            )


def is_nearly_balanced(size: int, largest: int) -> bool:
    """Whether a class of this size may have been oversampled towards the largest."""
    return size * _MAX_IMBALANCE > largest


def _class_name(value: Any) -> str:
    """One spelling, whether a file holds the class as 1, as 1.0 or as text."""
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value)


def _suggest_labels(table: Table) -> str:
    distinct_counts = table.frame.nunique()
    # Class columns tend to come last.
    names = list(distinct_counts[distinct_counts.between(2, MIN_ROWS)].iloc[::-1].sort_values(kind="stable").index)
    return f" It could be {listed(names[:_MAX_SUGGESTED], ' or ')}." if names else ""
