"""The cells of a file as a reader found them, before anything is known of names or types."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from truing.core.wording import some


@dataclass(frozen=True)
class Dialect:
    """How a table was saved, so that another can be saved in the same way."""

    suffix: str = ".csv"
    separator: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    line_end: str = "\n"
    sheet: str | None = None


@dataclass
class Grid:
    name: str
    cells: pd.DataFrame
    """Indexed by line or row number. An empty cell is "", and one beyond the end of its line is missing."""
    dialect: Dialect
    hidden: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def at(self, numbers: Sequence[int]) -> str:
        """`line 3`, or `rows 4, 9 and 12`. Notes go into reports, so they give a cell's place and never its value."""
        unit = "line" if self.dialect.separator else "row"
        return f"{unit}{'s' if len(numbers) > 1 else ''} {some([str(number) for number in numbers])}"
