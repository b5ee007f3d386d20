"""Reading any supported file, or a Python list, into `Record`s, from which prompts, facts and so on are parsed."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from truing.core.errors import InputError
from truing.data.cells import column_key
from truing.data.delimited import is_table, split_delimited
from truing.data.files import (
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    OFFICE_SIGNATURES,
    PROSE_SUFFIXES,
    clean,
    is_pandas,
    peek,
    read_text,
)
from truing.data.grid import Grid
from truing.data.layout import named_rows
from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from truing.data.structured import json_values

_JSON_OPENING = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')


@dataclass(frozen=True)
class Record:
    """A row's cells by column key. A bare string, such as a line of a text file, is the one cell `text`."""

    place: str
    cells: dict[str, Any]
    is_line: bool = False
    folder: Path = Path()
    """What a path in a cell is relative to."""

    @property
    def file(self) -> str:
        return self.place.rpartition(", ")[0] or self.place

    def get(self, *names: str) -> Any:
        """The first of these cells that is filled in, or None."""
        for name in names:
            value = self.cells.get(name)
            if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
                return value
        return None

    def text(self, *names: str) -> str | None:
        value = self.get(*names)
        return None if value is None else self.as_text(value, names[0])

    def as_text(self, value: Any, what: str) -> str:
        if not isinstance(value, str | int | float):
            raise self.error(f"{what} must be text, and is a {type(value).__name__}. Give a string.")
        return clean(str(value), self.place)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def lacks(self, what: str, fix: str) -> InputError:
        filled = [name for name in self.cells if self.get(name) is not None]
        return self.error(f"found no {what} (filled in: {', '.join(filled) or 'nothing'}). {fix}")


def read_records(source: Any, known: Collection[str]) -> list[Record]:
    """`known` holds the column names that the caller understands, by which a table's header is found."""
    if isinstance(source, Path) and source.suffix.lower() in PARQUET_SUFFIXES:
        from truing.data.parquet import read_parquet

        return _of_file(_from_list(read_parquet(source, lambda table: table.to_pylist()), str(source)), source)
    if isinstance(source, Path) and _is_workbook(source):
        from truing.data.workbooks import read_sheet

        return _of_file(_from_grid(read_sheet(source, known=known), known), source)
    if isinstance(source, Path):
        return parse_records(read_text(source), source, known)
    name = "the table given" if is_pandas(source) else "the list given"
    return _at_least_one(_from_list(as_rows(source), name), name.capitalize())


def parse_records(text: str, path: Path, known: Collection[str]) -> list[Record]:
    return _of_file(_from_text(text, path, known), path)


def as_rows(source: Any) -> list[Any]:
    if is_pandas(source):  # A DataFrame, which would iterate over its column names.
        cells = source.astype(object).where(source.notna(), None)
        return list(cells.to_dict("records") if cells.ndim == 2 else cells)
    if isinstance(source, Iterable) and not isinstance(source, Mapping | str | bytes):
        return list(source)
    raise InputError(f"Expected the path of a file or a list of rows, and got a {type(source).__name__}.")


def layout_of(text: str, path: Path, known: Collection[str]) -> Literal["delimited", "json", "lines"]:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES or (suffix not in CSV_SUFFIXES + PROSE_SUFFIXES and _JSON_OPENING.match(text)):
        return "json"
    return "delimited" if suffix in CSV_SUFFIXES or is_table(text, path, known) else "lines"


def wrapping_key(value: Any, known: Collection[str]) -> str | None:
    """The key of the rows in an export such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or any(column_key(key) in known and key != "prompts" for key in value):
        return None
    keys = [key for key, part in value.items() if isinstance(part, list)]
    return keys[0] if len(keys) == 1 else None


def is_blank(row: Any) -> bool:
    return isinstance(row, str) and not row.strip()


def _of_file(found: Iterable[Record], path: Path) -> list[Record]:
    return _at_least_one((replace(record, folder=path.parent) for record in found), str(path))


def _at_least_one(found: Iterable[Record], name: str) -> list[Record]:
    if records := list(found):
        return records
    raise InputError(f"{name} has no rows. Add some, or name another file.")


def _is_workbook(path: Path) -> bool:
    """Many systems export plain text under the name .xls."""
    return path.suffix.lower() in WORKBOOK_SUFFIXES and peek(path).startswith(OFFICE_SIGNATURES)


def _from_grid(grid: Grid, known: Collection[str]) -> Iterator[Record]:
    place = f"{grid.name}, {grid.unit}"
    for line, row in named_rows(grid, known):
        yield Record(f"{place} {line}", {"text": row} if isinstance(row, str) else row)


def _from_text(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    layout = layout_of(text, path, known)
    if layout == "delimited":
        yield from _from_grid(split_delimited(text, path, known), known)
    elif layout == "json":
        yield from _from_json(text, path, known)
    else:
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield Record(f"{path}, line {number}", {"text": line}, is_line=True)


def _from_json(text: str, path: Path, known: Collection[str]) -> Iterator[Record]:
    values = list(json_values(text, path))
    only: Any = values[0][1] if len(values) == 1 else None
    if (key := wrapping_key(only, known)) is not None:
        only = only[key]
    if isinstance(only, list):
        yield from _from_list(only, str(path))
    else:
        yield from (record_of(value, f"{path}, line {line}") for line, value in values)


def _from_list(rows: Iterable[Any], name: str) -> Iterator[Record]:
    for number, row in enumerate(rows, start=1):
        if not is_blank(row):
            yield record_of(row, f"{name}, item {number}")


def record_of(row: Any, place: str) -> Record:
    if isinstance(row, str):
        return Record(place, {"text": row})
    if isinstance(row, Mapping):
        return Record(place, {column_key(key): value for key, value in row.items()})
    if isinstance(row, list) and row and all(isinstance(turn, Mapping) for turn in row):
        return Record(place, {"messages": row})
    raise InputError(f"{place}: expected text or an object with named fields, and found {row!r:.60}. Mend that row.")
