"""Building a DataFrame of untyped cells under distinct column names, from a `Grid`, a Parquet file or a DataFrame."""

from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path

import pandas as pd

from truing.core import progress
from truing.core.errors import InputError
from truing.core.wording import some
from truing.data.grid import Grid, Row
from truing.data.layout import find_table
from truing.data.parquet import read_parquet
from truing.data.tables.cells import as_text, cell_text, unescape_formulas

_ROWS_AT_A_TIME = 5_000


def grid_frame(grid: Grid) -> pd.DataFrame:
    """Indexed by line or row number. An empty cell is "", and one beyond the end of its line is missing."""
    layout = find_table(grid)
    header = layout.header.cells if layout.header else []
    if not (batches := list(_batches(layout.body, grid))):
        raise InputError(f"{grid.name} has no rows of data. Add them under its column names, or name another file.")
    columns = range(max(len(header), *(batch.shape[1] for batch in batches)))
    body = pd.concat(batches).reindex(columns=columns)
    names = as_text(pd.Series(header, dtype=object)).reindex(columns, fill_value="")
    if grid.dialect.separator:
        body = body.astype("str")
        names = unescape_formulas(_aligned(names, len(header) or int(body.iloc[0].notna().sum()), body, grid))
    used = [column for column in columns if names[column] or (as_text(body[column]) != "").any()]
    return body[used].set_axis(_distinct_names(names[used], grid), axis="columns")


def parquet_frame(path: Path, grid: Grid) -> pd.DataFrame:
    frame = read_parquet(path, lambda table: table.to_pandas(ignore_metadata=True, integer_object_nulls=True))
    return copied_frame(frame, grid)


def copied_frame(frame: pd.DataFrame, grid: Grid) -> pd.DataFrame:
    """A copy, in which each named level of the index is a column."""
    if frame.empty:
        raise InputError(f"{grid.name} has no rows or no columns. Give a table with both.")
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    labels = (label if isinstance(label, tuple) else (label,) for label in frame.columns)
    names = _distinct_names((" ".join(map(cell_text, label)) for label in labels), grid)
    return frame.set_axis(range(1, len(frame) + 1)).set_axis(names, axis="columns").copy()


def _batches(rows: Iterator[Row], grid: Grid) -> Iterator[pd.DataFrame]:
    """A few rows at a time, since Python strings take several times the memory of a packed column."""
    done, dtype = 0, "str" if grid.dialect.separator else object
    with progress.task(f"Reading {Path(grid.name).name}", grid.lines, logged=False) as advance:
        while batch := {row.line: row.cells for row in islice(rows, _ROWS_AT_A_TIME)}:
            yield pd.DataFrame(dict(enumerate(zip_longest(*batch.values()))), index=list(batch), dtype=dtype)
            advance(max(batch) - done)
            done = max(batch)


def _aligned(names: pd.Series, width: int, body: pd.DataFrame, grid: Grid) -> pd.Series:
    """Refuses a line with more cells than the header, since some of them then stand in the wrong column."""
    beyond = body.iloc[:, width:].apply(as_text).ne("").any(axis="columns")
    if body.shape[1] == width + 1 and beyond.all() and body[0].is_unique:
        grid.notes.append("Each line has one cell more than the header, so the first was taken for the row's name.")
        return names.shift(fill_value="")
    if beyond.any():
        line = beyond.idxmax()
        raise grid.too_wide(line, body.loc[line].notna().sum(), width)
    last_named = max((column for column in names.index if names[column]), default=width - 1)
    if short := list(body.index[body[last_named].isna()]):
        grid.notes.append(f"There are fewer cells than columns at {grid.at(short)}. The last ones count as missing.")
    return names


def _distinct_names(names: Iterable[str], grid: Grid) -> list[str]:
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
