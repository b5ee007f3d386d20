"""Splitting delimited text, such as CSV and TSV, into a `Grid`."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from truing.core.errors import InputError
from truing.data.files import MAX_FILE_BYTES
from truing.data.grid import Dialect, Grid, Row
from truing.data.layout import KNOWN_HEADER_ROWS, known_header, named_rows
from truing.data.limits import refuse_many_cells

_ONE_COLUMN = "\x1f"
# A comma is also a decimal mark, so it loses a tie. The rare ones also occur inside cells, so they are tried last.
_USUAL_SEPARATORS = "\t;|,"
_RARE_SEPARATORS = "\x1f\x01~^"
_PROSE_SEPARATORS = " :"  # Only for tables without known columns: they would split "Question: why?" into a header.
_SAMPLE_CHARACTERS = 500_000
_HEADER_CHARACTERS = 100_000
_SAMPLE_ROWS = 200
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)


def split_delimited(text: str, path: Path, known: Collection[str] = ()) -> Grid:
    """Detects the separator, with the help of any `known` column names, and splits the text by it."""
    if declared := _DECLARED_SEPARATOR.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        sample = text[:_SAMPLE_CHARACTERS]
        separator = _separator_by_header(sample, path, known) if known else _separator_by_width(sample, path)

    def rows() -> Iterator[Row]:
        width = 0
        for height, row in enumerate(split_rows(text, separator, path), start=1):
            if not known:  # A DataFrame pads every row to the widest.
                refuse_many_cells(str(path), height, width := max(width, len(row.cells)))
            yield row

    return Grid(str(path), Dialect(separator=separator), rows, lines=text.count("\n") + 1)


def delimited_rows(text: str, path: Path, known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | str]]:
    return named_rows(split_delimited(text, path, known), known)


def split_rows(text: str, separator: str, path: Path, *, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    # Spaces between a closing quote and the line's end are harmless, and the strict parser rejects them.
    text = re.sub(r'" +(?=\n|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line}: a cell that opens with a quote does not end with one. "
            'Put the whole cell in quotes, and write a quote inside it twice ("").'
        ) from None


def is_table(text: str, path: Path, known: Collection[str]) -> bool:
    """Whether a file named as plain text opens with a header and rows of its width, as Excel saves a .txt file."""
    splits = _trial_splits(text, path).values()
    even = (rows for rows in splits if len(rows) > 1 and len({len(row.cells) for row in rows}) == 1)
    return any(len(rows[0].cells) > 1 and known_header(rows[:1], known) for rows in even)


def _first_rows(sample: str, separator: str, path: Path, count: int) -> list[Row]:
    return list(islice(split_rows(sample, separator, path, strict=False), count))


def _trial_splits(text: str, path: Path) -> dict[str, list[Row]]:
    sample = text[:_HEADER_CHARACTERS]
    separators = [_ONE_COLUMN, *(mark for mark in _USUAL_SEPARATORS[::-1] + _RARE_SEPARATORS if mark in sample)]
    return {mark: _first_rows(sample, mark, path, KNOWN_HEADER_ROWS) for mark in separators}


def _separator_by_header(sample: str, path: Path, known: Collection[str]) -> str:
    """The one that gives the widest header. Without a header, a usual one that splits every row, if any does."""
    splits = _trial_splits(sample, path)
    if headers := {mark: header for mark, rows in splits.items() if (header := known_header(rows, known))}:
        return max(headers, key=lambda mark: headers[mark].header_rank)
    usual = (mark for mark in splits if mark in _USUAL_SEPARATORS)
    return next((mark for mark in usual if all(len(row.cells) > 1 for row in splits[mark])), _ONE_COLUMN)


def _separator_by_width(sample: str, path: Path) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def agreement(separator: str) -> float:
        widths = [len(row.cells) for row in _first_rows(sample, separator, path, _SAMPLE_ROWS)]
        return max(Counter(width for width in widths if width > 1).values(), default=0) / max(1, len(widths))

    usual, rare = (max(marks, key=agreement) for marks in (_USUAL_SEPARATORS, _RARE_SEPARATORS + _PROSE_SEPARATORS))
    if agreement(usual) < 0.5 and agreement(rare) > 0.9:
        return rare
    return usual if agreement(usual) else ","
