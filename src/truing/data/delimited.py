"""CSV and TSV with any separator, found by looking for a header with a known column."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from truing.core.errors import InputError
from truing.data.files import LARGEST_FILE

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LAST_HEADER_ROW = 20
_SAMPLE_CHARACTERS = 100_000


def column_key(name: object) -> str:
    """`Correct Answer`, `correctAnswer` and `correct-answer` all become `correct_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.sub(r"[\s_-]+", "_", spaced.strip()).lower()


def delimited_rows(text: str, path: Path, known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each row with its line number: by column name, or as bare text from a lone column without a header."""
    found = _find_header(text, path, known)
    if found is None:
        yield from _headerless(text, path, known)
        return
    separator, header_line, names = found
    if repeated := sorted({name for name in names if name in known and names.count(name) > 1}):
        raise InputError(f"{path}, line {header_line}: two columns are called {repeated[0]}. Rename one.")
    for line, cells in split_rows(text, separator, path):
        if line <= header_line or [column_key(cell) for cell in cells] == names:
            continue
        _refuse_fence(cells, path, line)
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                f"Put double quotes around text that contains {separator!r}."
            )
        yield line, dict(zip(names, cells, strict=False))


def sheet_rows(
    rows: Iterable[tuple[int, Sequence[str]]], path: Path, known: Collection[str]
) -> Iterator[tuple[int, dict[str, str] | str]]:
    """As `delimited_rows`, for a sheet's numbered rows. They are read as the CSV file that it would be saved as."""
    lines: list[str] = []
    numbers, previous = {}, 0
    for number, cells in rows:
        lines += [""] * (number - previous - 1)  # A blank row sets a title apart.
        numbers[len(lines) + 1], previous = number, number
        quoted = ",".join('"' + cell.replace('"', '""') + '"' for cell in cells)
        lines += re.split(r"\r*\n|\r", quoted)
    return ((numbers[line], row) for line, row in delimited_rows("\n".join(lines), path, known))


def split_rows(text: str, separator: str, path: Path, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    return ((first, cells) for first, _, cells in spanning_rows(text, separator, path, strict=strict))


def is_table(text: str, path: Path, known: Collection[str]) -> bool:
    """Whether a file named as plain text opens with a header and rows of its width, as Excel saves a .txt file."""
    for separator in _SEPARATORS:
        rows = [cells for _, cells in _first_rows(text, separator, path)]
        is_even = len(rows) > 1 and len(rows[0]) > 1 and all(len(cells) == len(rows[0]) for cells in rows)
        if is_even and any(column_key(cell) in known for cell in rows[0]):
            return True
    return False


def separator_of(text: str, path: Path, known: Collection[str]) -> str:
    found = _find_header(text, path, known)
    return found[0] if found else _NO_SEPARATOR


def spanning_rows(
    text: str, separator: str, path: Path, *, strict: bool = True
) -> Iterator[tuple[int, int, list[str]]]:
    """The rows that are not blank, each with its first and its last line."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    # Spaces between a closing quote and the line's end are harmless, and the strict parser rejects them.
    text = re.sub(r'" +(?=\n|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, reader.line_num, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}, line {line}: a cell that opens with a quote does not end with one. "
            'Put the whole cell in quotes, and write a quote inside it twice ("").'
        ) from None


def _first_rows(text: str, separator: str, path: Path) -> list[tuple[int, list[str]]]:
    return list(islice(split_rows(text[:_SAMPLE_CHARACTERS], separator, path, strict=False), _LAST_HEADER_ROW))


def _find_header(text: str, path: Path, known: Collection[str]) -> tuple[str, int, list[str]] | None:
    candidates = []
    for separator in _NO_SEPARATOR + _SEPARATORS:
        rows = _first_rows(text, separator, path)
        for index, (line, cells) in enumerate(rows):
            names = [column_key(cell) for cell in cells]
            if any(name in known for name in names) and _are_titles(rows[:index], line, cells):
                candidates.append((separator, line, names))
    # A title may itself be a column's name, so the widest row wins, and then the first.
    return max(candidates, key=lambda found: (sum(map(bool, found[2])), len(found[2]), -found[1]), default=None)


def _are_titles(above: list[tuple[int, list[str]]], line: int, header: list[str]) -> bool:
    """Whether the rows above a header can be passed over. One as full as the header is data, or the true header."""

    def filled(cells: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    if filled(header) == 1:  # Nothing tells a title from a row but the blank line under it.
        return not above or (len(above) <= 3 and above[-1][0] < line - 1)
    return all(filled(cells) < filled(header) or len(cells) != len(header) for _, cells in above)


def _headerless(text: str, path: Path, known: Collection[str]) -> Iterator[tuple[int, str]]:
    openings = [_first_rows(text, mark, path) for mark in _SEPARATORS]
    has_columns = any(rows and all(len(cells) > 1 for _, cells in rows) for rows in openings)
    first = text.strip().partition("\n")[0]
    if has_columns or len(first.split()) < 3:
        raise InputError(
            f"{path} has no column that truing knows; it begins {first[:80]!r}. "
            f"Give it a header row that uses these names: {', '.join(known)}."
        )
    for line, cells in split_rows(text, _NO_SEPARATOR, path):
        if line <= _LAST_HEADER_ROW and column_key(cells[0]) in known:
            raise InputError(f"{path}, line {line} could be a header or a row. Put the header on the first line.")
        _refuse_fence(cells, path, line)
        yield line, cells[0]


def _refuse_fence(cells: list[str], path: Path, line: int) -> None:
    """The words around a fence would pass for rows."""
    if len(cells) == 1 and re.fullmatch(r"```\w*", cells[0].strip()):
        raise InputError(f"{path}, line {line}: a Markdown fence. Remove it, and any words around the table.")
