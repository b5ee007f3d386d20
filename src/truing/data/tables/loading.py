"""Loading a `Table` from a path or a DataFrame. A file's first bytes decide its format, since names mislead."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.data.delimited import split_delimited
from truing.data.files import OFFICE_SIGNATURES, decode_with_codec, normalize_lines, peek, read_bytes
from truing.data.grid import Dialect, Grid
from truing.data.parquet import PARQUET_SIGNATURE
from truing.data.settings import PARQUET_SUFFIXES, TEXT_SUFFIXES, TableKind
from truing.data.tables.columns import infer_types
from truing.data.tables.frames import copied_frame, grid_frame, parquet_frame
from truing.data.tables.table import Table
from truing.data.workbooks import damaged_error, read_sheet

_HEAD_BYTES = 100_000
_OTHER_TEXT = re.compile(r'\s*(?:(?P<markup><(?:\?xml|!doctype|html|table))|\{\s*"|\[\s*[\[{])', re.IGNORECASE)


def open_table(settings: TableKind, target: Any) -> Table:
    return read_table(target, settings.sheet)


def read_table(source: Any, sheet: str | None = None) -> Table:
    """Reads a file or copies a DataFrame. An open `Table` comes back as it is."""
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        cells = copied_frame(source, grid := Grid("DataFrame", Dialect()))
    elif isinstance(source, str | os.PathLike):
        cells, grid = _read_file(user_path(source), sheet)
    else:
        raise InputError(f"Expected the path of a table or a DataFrame, and got a {type(source).__name__}.")
    if sheet is not None and grid.dialect.sheet is None:
        raise InputError(f"{grid.name} is no workbook, so it has no sheet {sheet!r}. Drop --sheet.")
    grid.rows = tuple  # Frees the file's text before the columns are converted.
    frame = infer_types(cells, grid)
    return Table(grid.name, frame, tuple(grid.hidden), tuple(grid.notes), grid.dialect, tuple(grid.other_sheets))


def _read_file(path: Path, sheet: str | None) -> tuple[pd.DataFrame, Grid]:
    opening, suffix = peek(path, _HEAD_BYTES), path.suffix.lower()
    if opening.startswith(OFFICE_SIGNATURES):
        grid = read_sheet(path, None if sheet is None else str(sheet))
    elif suffix in PARQUET_SUFFIXES or (opening.startswith(PARQUET_SIGNATURE) and b"\x00" in opening):
        grid = Grid(str(path), Dialect(suffix=".parquet"))
        return parquet_frame(path, grid), grid
    elif opening and suffix in (".xlsx", ".xlsm", ".ods"):  # Many systems export plain text as .xls, and none as these.
        raise damaged_error(path, "it does not begin as one does")
    else:
        grid = _read_delimited(path, suffix if suffix in TEXT_SUFFIXES else ".csv")
    return grid_frame(grid), grid


def _read_delimited(path: Path, suffix: str) -> Grid:
    text, codec = decode_with_codec(read_bytes(path), path)
    # Excel reads UTF-8 only after a byte-order mark, so a copy needs one unless this file was UTF-8 without it.
    encoding = "utf-8" if codec == "utf-8" and not text.startswith("\ufeff") else "utf-8-sig"
    line_end = "\r\n" if "\r" in text[:_HEAD_BYTES] else "\n"
    if other := _OTHER_TEXT.match(text := normalize_lines(text, path)):
        what = "a web page or XML" if other["markup"] else "JSON"
        raise InputError(f"{path} holds {what}. Save the table in it as CSV, .xlsx or Parquet.")
    grid = split_delimited(text, path)
    grid.dialect = replace(grid.dialect, suffix=suffix, encoding=encoding, line_end=line_end)
    return grid
