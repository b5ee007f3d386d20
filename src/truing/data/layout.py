"""Finding the header, the body and the footer of the table in a `Grid`.

A reader of prompts or training rows gives the column names that it knows. Any text can be one of its rows, so it
leaves out only titles, repeats of the header and a total that adds up. Without such names, numbers show the layout.
"""

import math
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile

from truing.core import progress
from truing.core.errors import InputError
from truing.data.cells import DATE, MISSING_NUMBER, OTHER_MARK, column_key, parse_number, value_text
from truing.data.grid import Grid, Row

KNOWN_HEADER_ROWS = 20
_HEADER_ROWS = 50
_SAMPLE_ROWS = 150
_FOOTER_ROWS = 20
_MAX_CLASSES = 20
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal|somme|average|mean|count):?", re.I)


@dataclass(frozen=True)
class Layout:
    header: Row | None
    body: Iterator[Row]
    footer: list[Row]
    """Complete once `body` is exhausted, as are the grid's notes."""


def find_table(grid: Grid, known: Collection[str] = ()) -> Layout:
    """Splits the grid's rows into header, body and footer, and notes on the grid what is left out."""
    top = list(islice(grid.rows(), KNOWN_HEADER_ROWS if known else _SAMPLE_ROWS))
    if not top:
        raise InputError(f"{grid.name} holds separators and no cells. Add its content, or name another file.")
    sample = [] if known else [_Profile(row) for row in top]
    numeric = _numeric_columns(sample[len(sample) // 2 :])
    if known:
        header = known_header(top, known)
        first = header or top[0]
    else:
        first, is_header = _first_row(sample, numeric, grid)
        header = first if is_header else None
    _note(grid, [row.line for row in top if row.line < first.line], "above the table")
    if not header:
        grid.notes.append("The first row holds data and no names, so the columns are called column 1, and so on.")
    units = _units([one for one in sample if one.row.line > first.line], numeric) if header else []
    spelling = column_key if known else value_text
    names = [spelling(cell) for cell in header.cells] if header else []
    repeats: dict[int, None] = {}
    footer: list[Row] = []

    def data_rows() -> Iterator[Row]:
        for row in grid.rows():
            if row.line < first.line or row == header:
                continue
            if names and spelling(row.cells[0]) == names[0] and [*map(spelling, row.cells[: len(names)])] == names:
                repeats[row.line] = None
            elif row.line not in units:
                yield row

    def body() -> Iterator[Row]:
        tail: deque[Row] = deque()  # Held back, since the footer is found from the end.
        for row in data_rows():
            tail.append(row)
            if len(tail) > _FOOTER_ROWS:
                yield tail.popleft()
        footer.extend(_total(tail, data_rows, grid) if known else _footer(tail, data_rows, numeric, len(first.cells)))
        _note(grid, list(repeats), "where the header is repeated")
        _note(grid, [line for line in units if line not in repeats], "under the header, as units or remarks")
        _note(grid, [row.line for row in footer], "below the table, as totals or remarks")
        yield from islice(tail, len(tail) - len(footer))

    return Layout(header, body(), footer)


def known_header(rows: Sequence[Row], known: Collection[str]) -> Row | None:
    """The widest of these rows that has a `known` column name and only titles above it."""

    def is_under_titles(above: Sequence[Row], header: Row) -> bool:
        if header.filled == 1:  # Nothing tells a title from a row but the blank line under it.
            return not above or (len(above) <= 3 and above[-1].line < header.line - 1)
        return all(row.filled < header.filled or len(row.cells) != len(header.cells) for row in above)

    named = (index for index, row in enumerate(rows) if any(column_key(cell) in known for cell in row.cells))
    headers = (rows[index] for index in named if is_under_titles(rows[:index], rows[index]))
    return max(headers, key=lambda row: row.header_rank, default=None)


def named_rows(grid: Grid, known: Collection[str]) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Each row with its line number: by column name, or as bare text from a lone column without a header."""
    layout = find_table(grid, known)
    names = [column_key(cell) for cell in layout.header.cells] if layout.header else []
    if layout.header is None:
        first = next(iter(grid.rows())).cells
        opening = (grid.dialect.separator or ",").join(map(value_text, first)).strip().partition("\n")[0]
        if len(first) > 1 or len(opening.split()) < 3:
            raise InputError(
                f"{grid.name} has no column that truing knows; it begins {opening[:80]!r}. "
                f"Give it a header row that uses these names: {', '.join(known)}."
            )
    elif repeated := sorted({name for name in names if name in known and names.count(name) > 1}):
        raise grid.error(layout.header.line, f"two columns are called {repeated[0]}. Rename one.")
    for line, _, values in layout.body:
        cells = values if grid.dialect.separator else [value_text(value) for value in values]
        if len(cells) == 1 and re.fullmatch(r"```\w*", cells[0].strip()):  # The words around it would pass for rows.
            raise grid.error(line, "a Markdown fence. Remove it, and any words around the table.")
        if len(cells) > max(1, len(names)) and any(map(str.strip, cells[max(1, len(names)) :])):
            raise grid.too_wide(line, len(cells), len(names))
        if not names and line <= KNOWN_HEADER_ROWS and column_key(cells[0]) in known:
            raise InputError(f"{grid.name}, {grid.at([line])} could be a header or a row. Put the header first.")
        yield line, dict(zip(names, cells, strict=False)) if names else cells[0]
    if layout.footer:
        progress.say(f"{grid.name}: left out {grid.at([layout.footer[0].line])}, which is the total of the rows above.")


def _text(row: Row, column: int) -> str:
    return unicodedata.normalize("NFC", value_text(row.cells[column]).strip()) if column < len(row.cells) else ""


def _filled(row: Row) -> dict[int, str]:
    return {column: text for column in range(len(row.cells)) if (text := _text(row, column))}


class _Profile:
    """A row's filled cells as text by column, and the columns that hold a figure (a number or a date) or a word."""

    def __init__(self, row: Row) -> None:
        self.row, self.text = row, _filled(row)
        cells = self.text.items()
        self.figures = {at for at, text in cells if parse_number(text) is not None or re.fullmatch(DATE, text)}
        self.words = {at for at, text in cells if at not in self.figures and text.lower() not in MISSING_NUMBER}


def _numeric_columns(sample: Sequence[_Profile]) -> set[int]:
    figures = Counter(column for one in sample for column in one.figures)
    return set(figures - Counter(column for one in sample for column in one.words))


def _first_row(sample: Sequence[_Profile], numeric: set[int], grid: Grid) -> tuple[Row, bool]:
    """The row where the table starts, and whether it names the columns."""
    widest = max(len(one.text) for one in sample)
    ranks, seen, data_run = {}, [], 0
    for index, one in enumerate(sample[:_HEADER_ROWS]):
        is_wide, words, figures = len(one.text) > widest / 2, len(one.words & numeric), len(one.figures & numeric)
        data_run = data_run + 1 if is_wide and figures >= max(1, words) else 0
        if data_run == 3:  # A line of export details can look like data, but three in a row hardly do.
            break
        if is_wide and words > figures and one.text not in seen:
            seen.append(one.text)
            # Titles, group names and units leave gaps or repeat themselves. An empty row sets a preamble apart.
            ranks[one] = len(set(one.text.values())), not one.text.get(0, "").startswith("# "), one.row.line - index
    if ranks:
        return max(ranks, key=ranks.__getitem__).row, True
    first = next(one for one in sample if len(one.text) > widest / 2)
    return first.row, not first.figures & numeric or bool(first.words & numeric) or _is_numeric_header(first, grid)


def _is_numeric_header(first: _Profile, grid: Grid) -> bool:
    """Whether a row that is mostly numbers is a header all the same: 0, 1, 2, or years, or wavelengths and a class."""
    values = [value for value in map(parse_number, first.text.values()) if value is not None]
    if len(values) > 2 and all(right - left == 1 for left, right in pairwise(values)):
        return True
    below = {column: Counter[str]() for column in first.words}
    for row in grid.rows() if below else ():
        for column, counts in below.items() if row.line > first.row.line else ():
            counts[_text(row, column)] += 1
    return any(
        len(counts) <= min(_MAX_CLASSES, counts.total() / 2) and first.text[column] not in counts
        for column, counts in below.items()
    )


def _units(below: Sequence[_Profile], numeric: set[int]) -> list[int]:
    """The lines of rows such as `years, mg/dl, kg`, or a rule of dashes, straight under the header."""

    def is_units(one: _Profile) -> bool:
        # With one column of numbers, a word in it says too little, unless the row holds nothing else.
        has_units = one.words & numeric and (len(numeric) > 1 or len(one.text) == 1)
        return bool(has_units or (numeric and not one.words)) and not one.figures & numeric

    return [one.row.line for one in takewhile(is_units, below)]


def _footer(tail: Sequence[Row], rows: Callable[[], Iterator[Row]], numeric: set[int], width: int) -> list[Row]:
    """The totals and remarks at the end."""
    footer: list[Row] = []
    for one in map(_Profile, reversed(tail)):
        column, label = min(one.text.items())
        is_remark = len(one.text) == 1 and one.words and (width > 2 or column in numeric)
        # "Total" may also be one of a column's own values.
        if not (is_remark or _SUMMARY.fullmatch(label)) or sum(_text(row, column) == label for row in rows()) > 1:
            break
        footer.insert(0, one.row)
    return footer


def _total(tail: Sequence[Row], rows: Callable[[], Iterator[Row]], grid: Grid) -> list[Row]:
    """The last row, if it holds only a word such as Total and numbers, of which one sums or counts the rows above."""
    for row in tail:
        (column, label), *others = _filled(row).items()
        if not (_SUMMARY.fullmatch(label) and others and all(parse_number(text) is not None for _, text in others)):
            continue
        above = [earlier for earlier in rows() if earlier.line < row.line]
        is_value = any(_text(earlier, column) == label for earlier in above)
        if not is_value and any(_adds_up(text, [_text(earlier, at) for earlier in above]) for at, text in others):
            if row != tail[-1]:
                raise grid.error(row.line, "a total with more rows under it. Remove the total, and any remarks.")
            return [row]
    return []


def _adds_up(total: str, cells: Sequence[str]) -> bool:
    for mark in OTHER_MARK:
        terms = [value for cell in cells if (value := parse_number(cell, mark)) is not None]
        expected = sum(terms) if terms else len(cells)
        is_sum_of_several = sum(map(bool, terms or cells)) > 1
        if is_sum_of_several and math.isclose(parse_number(total, mark) or 0, expected):
            return True
    return False


def _note(grid: Grid, lines: Sequence[int], what: str) -> None:
    if lines:
        grid.notes.append(f"Left out {grid.at(lines)}, {what}.")
