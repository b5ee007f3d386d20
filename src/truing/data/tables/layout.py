"""Finding the table among a file's cells: its header, and what stands above, between and below its rows."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.wording import some
from truing.data.tables.cells import as_text, is_gap, unguarded
from truing.data.tables.dates import DATE
from truing.data.tables.grid import Grid
from truing.data.tables.numbers import POINT, Numerals

_LAST_HEADER_ROW = 50
_SAMPLE_ROWS = 150
_LONGEST_FOOTER = 20
_MOST_CLASSES = 20
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale|totaal|somme|average|mean|count):?", re.I)


def find_table(grid: Grid) -> pd.DataFrame:
    """The rows of data under their column names. Whatever is left out goes into the grid's notes."""
    top = _Rows(grid.cells.iloc[:_SAMPLE_ROWS])
    has_figures = top.figures[len(top.text) // 2 :].sum() > top.words[len(top.text) // 2 :].sum()
    line, is_header = _first_row(top, has_figures, grid.cells)
    if above := [number for number in top.text.index if number < line]:
        grid.notes.append(f"Left out {grid.at(above)}, above the table.")
    body = grid.cells.loc[line + is_header :]
    names = top.text.loc[line] if is_header else pd.Series("", index=body.columns, dtype="str")
    if is_header:
        body = _without(body, _repeats(body, grid.cells.loc[line]), "where the header is repeated", grid)
        body = _without(body, _units(top, line, has_figures), "under the header, as units or remarks", grid)
    else:
        grid.notes.append("The first row holds data and no names, so the columns are called column 1, and so on.")
    body = _without(body, _footer(body, has_figures), "below the table, as totals or remarks", grid)
    if body.empty:
        raise InputError(f"{grid.name} has no rows of data. Add them under its column names, or name another file.")
    if grid.dialect.separator:
        names = unguarded(_aligned(names, int(grid.cells.loc[line].notna().sum()), body, grid))
    used = [place for place in body if names[place] or (as_text(body[place]) != "").any()]
    return body[used].set_axis(distinct_names(names[used], grid), axis="columns")


def distinct_names(names: Iterable[str], grid: Grid) -> list[str]:
    taken: dict[str, None] = {}
    renamed = []
    for position, given in enumerate(names, start=1):
        stem = name = " ".join(given.split()) or f"column {position}"
        copy = 1
        while name in taken:
            copy += 1
            name = f"{stem} ({copy})"
        taken[name] = None
        renamed += [name] if copy > 1 else []
    if renamed:
        grid.notes.append(f"Some columns share a name, so the later ones are called {some(renamed)}.")
    return list(taken)


class _Rows:
    """A few rows as text, and which of their cells hold a figure (a number or a date) and which a word."""

    def __init__(self, cells: pd.DataFrame) -> None:
        flat = as_text(pd.Series(cells.to_numpy(dtype=object).ravel(), dtype=object))
        is_figure = Numerals.of(flat).is_number | flat.str.fullmatch(DATE)
        self.text, self.figures, self.words = (
            pd.DataFrame(part.to_numpy().reshape(cells.shape), index=cells.index, columns=cells.columns)
            for part in (flat, is_figure, ~is_figure & ~is_gap(flat))
        )
        self.filled = (self.text != "").sum(axis="columns")


def _first_row(top: _Rows, has_figures: pd.Series, cells: pd.DataFrame) -> tuple[int, bool]:
    """Where the table starts, and whether that row names its columns."""
    words, figures = (part.loc[:, has_figures].sum(axis="columns") for part in (top.words, top.figures))
    is_wide = top.filled > top.filled.max() / 2
    is_data = is_wide & (figures > 0) & (figures >= words)
    # A line of export details can look like data, but three in a row hardly do.
    is_above = ~(is_data.rolling(3).sum() == 3).cummax() & (np.arange(len(is_data)) < _LAST_HEADER_ROW)
    candidates = top.text[is_wide & is_above & (words > figures)].drop_duplicates()
    if len(candidates):
        # Titles, group names and units leave gaps or repeat themselves. An empty row sets a preamble apart.
        blanks_above = top.text.index.to_series() - np.arange(len(top.text))
        ranks = {
            line: (len(set(row) - {""}), not row.iloc[0].startswith("# "), blanks_above[line])
            for line, row in candidates.iterrows()
        }
        return max(ranks, key=ranks.__getitem__), True
    line = int(is_wide.idxmax())
    return line, not is_data[line] or bool(words[line]) or _names_in_figures(top, line, cells)


def _names_in_figures(top: _Rows, line: int, cells: pd.DataFrame) -> bool:
    """Whether a row that is mostly numbers is a header all the same: 0, 1, 2, or years, or wavelengths and a class."""
    values = Numerals.of(top.text.loc[line].astype("str")).values(POINT)
    if len(values) > 2 and (np.diff(values) == 1).all():
        return True
    for place in top.words.columns[top.words.loc[line]]:
        below = as_text(cells.loc[line + 1 :, place])
        if below.nunique() <= min(_MOST_CLASSES, len(below) / 2) and top.text.loc[line, place] not in set(below):
            return True
    return False


def _repeats(body: pd.DataFrame, header: pd.Series) -> list[int]:
    for place, name in header.dropna().items():
        body = body[body[place] == name]
        if body.empty:
            break
    return list(body.index)


def _units(top: _Rows, header: int, has_figures: pd.Series) -> list[int]:
    """Rows such as `years, mg/dl, kg`, or a rule of dashes, straight under the header."""
    words, figures = (part.loc[header + 1 :, has_figures].sum(axis="columns") for part in (top.words, top.figures))
    is_wordless = ~top.words.loc[header + 1 :].any(axis="columns") & has_figures.any()
    # With one column of numbers, a word in it says too little, unless the row holds nothing else.
    has_units = (words > 0) & ((has_figures.sum() > 1) | (top.filled.loc[header + 1 :] == 1))
    return list(words.index[((has_units | is_wordless) & (figures == 0)).cummin()])


def _footer(body: pd.DataFrame, has_figures: pd.Series) -> list[int]:
    end = _Rows(body.iloc[-_LONGEST_FOOTER:])
    lines = []
    for line in reversed(end.text.index):
        place = (end.text.loc[line] != "").idxmax()
        first = end.text.loc[line, place]
        is_remark = end.filled[line] == 1 and end.words.loc[line, place] and (body.shape[1] > 2 or has_figures[place])
        # "Total" may also be one of a column's own values.
        if not (is_remark or _SUMMARY.fullmatch(first)) or (as_text(body[place]) == first).sum() > 1:
            break
        lines.append(line)
    return lines[::-1]


def _without(body: pd.DataFrame, lines: list[int], what: str, grid: Grid) -> pd.DataFrame:
    if not (lines := [line for line in lines if line in body.index]):
        return body
    grid.notes.append(f"Left out {grid.at(lines)}, {what}.")
    return body.drop(lines)


def _aligned(names: pd.Series, width: int, body: pd.DataFrame, grid: Grid) -> pd.Series:
    """Refuses a line with more cells than the header, since some of them then stand in the wrong column."""
    beyond = body.iloc[:, width:].apply(as_text).ne("").any(axis="columns")
    if body.shape[1] == width + 1 and beyond.all() and body[0].is_unique:
        grid.notes.append("Each line has one cell more than the header, so the first was taken for the row's name.")
        return names.shift(fill_value="")
    if beyond.any():
        line = beyond.idxmax()
        raise InputError(
            f"{grid.name}, line {line}: {body.loc[line].notna().sum()} cells under {width} column names. "
            f"Put double quotes around any text or number that contains {grid.dialect.separator!r}."
        )
    last_named = max((place for place in names.index if names[place]), default=width - 1)
    if short := list(body.index[body[last_named].isna()]):
        grid.notes.append(f"There are fewer cells than columns at {grid.at(short)}. The last ones count as missing.")
    return names
