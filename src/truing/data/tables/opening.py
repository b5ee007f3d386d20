"""From what the user named to a `Table`. A file's first bytes decide how it is read, since names mislead."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.data.files import OFFICE_SIGNATURES, peek
from truing.data.settings import PARQUET_SUFFIXES, TEXT_SUFFIXES, TableKind
from truing.data.tables.columns import typed
from truing.data.tables.frames import PARQUET_SIGNATURE, frame_grid, read_parquet
from truing.data.tables.grid import Dialect, Grid
from truing.data.tables.layout import find_table
from truing.data.tables.table import Table
from truing.data.tables.text import read_delimited
from truing.data.tables.workbooks import damaged, read_workbook

_OPENING_BYTES = 100_000


def open_table(settings: TableKind, target: Any) -> Table:
    return read_table(target, settings.sheet)


def read_table(source: Any, sheet: str | None = None) -> Table:
    """Reads a file or copies a DataFrame. An open `Table` comes back as it is."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        grid = frame_grid(source, "DataFrame", Dialect())
    elif isinstance(source, str | os.PathLike):
        grid = _read_file(user_path(source), sheet)
    else:
        raise InputError(f"Expected the path of a table or a DataFrame, and got a {type(source).__name__}.")
    if sheet is not None and grid.dialect.sheet is None:
        raise InputError(f"{grid.name} is no workbook, so it has no sheet {sheet!r}. Drop --sheet.")
    is_laid_out = grid.dialect.separator or grid.dialect.sheet
    frame = typed(find_table(grid) if is_laid_out else grid.cells, grid)
    return Table(grid.name, frame, tuple(grid.hidden), tuple(grid.notes), grid.dialect)


def _read_file(path: Path, sheet: str | None) -> Grid:
    opening, suffix = peek(path, _OPENING_BYTES), path.suffix.lower()
    if opening.startswith(OFFICE_SIGNATURES):
        return read_workbook(path, None if sheet is None else str(sheet))
    if suffix in PARQUET_SUFFIXES or (opening.startswith(PARQUET_SIGNATURE) and b"\x00" in opening):
        return read_parquet(path)
    # Many systems export plain text under the name .xls, and none does under .xlsx.
    if opening and suffix in (".xlsx", ".xlsm", ".ods"):
        raise damaged(path, "it does not begin as one does")
    return read_delimited(path, opening, suffix if suffix in TEXT_SUFFIXES else ".csv")
