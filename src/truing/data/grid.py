"""The rows of a delimited file or a sheet, before anything is known of names or types. Imports no pandas."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truing.core.errors import InputError
from truing.core.wording import some


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[Any]

    @property
    def filled(self) -> int:
        return sum(bool(str(cell).strip()) for cell in self.cells)

    @property
    def header_rank(self) -> tuple[int, int, int]:
        """A title may itself be a column's name, so the widest row makes the best header, and then the first."""
        return self.filled, len(self.cells), -self.line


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
    dialect: Dialect
    rows: Callable[[], Iterable[Row]] = tuple
    """The rows that are not blank. Text is split anew on each call, so that a large file is never held as lists."""
    lines: int = 0
    hidden: list[str] = field(default_factory=list)
    other_sheets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return "line" if self.dialect.separator else "row"

    def at(self, numbers: Sequence[int]) -> str:
        """`line 3`, or `rows 4, 9 and 12`. Notes go into reports, so they give a cell's place and never its value."""
        return f"{self.unit}{'s' if len(numbers) > 1 else ''} {some([str(number) for number in numbers])}"

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.name}, {self.at([line])}: {message}")

    def too_wide(self, line: int, cells: int, names: int) -> InputError:
        fix = f"Put double quotes around any text or number that contains {self.dialect.separator!r}."
        return self.error(line, f"{cells} cells under {names} column names. {fix}")
