"""A table as a subject."""

import difflib
import hashlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from truing.core.errors import InputError, suggest
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.cells import column_key
from truing.data.grid import Dialect
from truing.data.tables.identifiers import is_identifier

_CELLS_PER_SECOND = 100_000


@dataclass(eq=False)
class Table:
    name: str
    frame: pd.DataFrame = field(repr=False)
    """Rows in the file's order. A column is int64, float64, float32, datetime or text, with NaN for a gap."""
    hidden: tuple[str, ...] = ()
    """What ships in the file without being on the screen, each as a phrase: "the hidden sheet Raw"."""
    notes: tuple[str, ...] = ()
    """Notes for the report on what the reader interpreted or left out. They hold no cell's value."""
    dialect: Dialect = field(default_factory=Dialect)
    other_sheets: tuple[str, ...] = ()
    """The visible sheets of its workbook that were not read."""

    kind = "table"
    capabilities = frozenset({Capability.ROWS})

    def column(self, name: str) -> str:
        """The column that a user means, whatever its letter case and spacing."""
        names, wanted = list(self.frame.columns), _letters(name)
        matches = [name] if name in names else [known for known in names if _letters(known) == wanted]
        if len(matches) > 1:
            raise InputError(f"{self.name} has several columns like {name!r}: {', '.join(matches)}. Give one exactly.")
        if not matches:
            # Typed in the column's own case, a near miss is nearer.
            spelling = max((name, name.lower(), name.title(), name.upper()), key=lambda given: _likeness(given, names))
            raise InputError(f"{self.name} has no column called {name!r}. {suggest(spelling, names)}")
        return matches[0]

    def first_column(self, keys: Iterable[str]) -> str | None:
        """The column with the first of these `column_key`s that any has."""
        columns = {column_key(name): name for name in self.frame}
        return next((columns[key] for key in keys if key in columns), None)

    @cached_property
    def identifiers(self) -> tuple[str, ...]:
        return tuple(name for name in self.frame.columns if is_identifier(name, self.frame[name]))

    def fingerprint(self) -> str:
        """The same for the same cells in any format. What a workbook hides counts too, since checks report it."""
        rows = pd.util.hash_pandas_object(self.frame, index=False).to_numpy()
        return fingerprint([list(self.frame.columns), hashlib.sha256(rows.tobytes()).hexdigest(), self.hidden])

    def describe(self) -> dict[str, Any]:
        rows, columns = self.frame.shape
        facts = {"sheet": self.dialect.sheet, "hidden": list(self.hidden), "reading": list(self.notes)}
        return {"rows": rows, "columns": columns} | {name: fact for name, fact in facts.items() if fact}

    def seconds(self, work: Work) -> float:
        return self.frame.size / _CELLS_PER_SECOND

    def release(self) -> None:
        """The rows stay: a repair reads them after the checks have, and a DataFrame cannot be opened again."""


def _letters(name: str) -> str:
    return column_key(unicodedata.normalize("NFC", str(name))).replace("_", "")


def _likeness(given: str, names: list[str]) -> float:
    return max(difflib.SequenceMatcher(None, given, name).ratio() for name in names)
