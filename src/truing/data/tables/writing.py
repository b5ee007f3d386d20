"""Writing a table in the format that its file name asks for, with text that no spreadsheet will run."""

import csv
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import xlsxwriter

from truing.core import progress
from truing.core.errors import InputError
from truing.core.files import replacing
from truing.data.grid import Dialect
from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from truing.data.tables.cells import BOOLEANS, cell_text, escape_formulas
from truing.data.tables.table import Table

_SEPARATORS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_MAX_SHEET_ROWS = 1_048_575
_MAX_CELL_LENGTH = 32_767
_DATE_COLUMN_WIDTH = 19
_FIRST_SHEET_DATE = pd.Timestamp("1900-03-01")


def write_table(frame: pd.DataFrame, path: Path, like: Table | None = None) -> None:
    """The file appears whole or not at all. `like` lends its separator, decimal mark, line ends or sheet name."""
    dialect, suffix = like.dialect if like else Dialect(), path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        _refuse_unfit_for_a_sheet(frame, path)
    with replacing(path) as partial:
        if suffix == ".xlsx":
            _write_workbook(_with_booleans(frame), partial, dialect)
        elif suffix in PARQUET_SUFFIXES:
            _with_booleans(frame).to_parquet(partial, index=False)
        else:
            write_delimited(frame, partial, dialect, dialect.separator or _SEPARATORS.get(suffix, ","))


def write_delimited(frame: pd.DataFrame, file: Path | io.BytesIO, dialect: Dialect, separator: str) -> None:
    texts = {name: escape_formulas(frame[name].astype("str")) for name in frame if frame[name].dtype.kind == "O"}
    header = escape_formulas(pd.Series(frame.columns, dtype="str"))
    # The writer quotes only its own line end. Another would begin a new row, and what follows it could be a formula.
    other_ends = [end for end in "\r\n" if end not in dialect.line_end]
    breaks = any(text.str.contains(end, regex=False).any() for text in (header, *texts.values()) for end in other_ends)
    frame.assign(**texts).to_csv(
        file,
        header=list(header),
        index=False,
        sep=separator,
        decimal=dialect.decimal,
        encoding=dialect.encoding,
        lineterminator=dialect.line_end,
        # Between spaces an empty cell shows only in quotes.
        quoting=csv.QUOTE_NONNUMERIC if breaks or separator == " " else csv.QUOTE_MINIMAL,
    )


def _with_booleans(frame: pd.DataFrame) -> pd.DataFrame:
    """A `Table` holds truth values as text, and these formats have a type for them."""
    texts = {name: frame[name].dropna() for name in frame if frame[name].dtype.kind == "O"}
    truths = {name: text == "True" for name, text in texts.items() if text.isin(list(BOOLEANS.values())).all()}
    return frame.assign(**{name: truth.astype("boolean") for name, truth in truths.items()})


def _refuse_unfit_for_a_sheet(frame: pd.DataFrame, path: Path) -> None:
    if path.suffix.lower() != ".xlsx":
        raise InputError(f"Cannot write {path}: the one kind of workbook that truing writes is .xlsx. Name it so.")
    if len(frame) > _MAX_SHEET_ROWS:
        raise InputError(f"Cannot write {path}: a sheet holds at most {_MAX_SHEET_ROWS:,} rows. Use CSV or Parquet.")
    for name in frame:
        if frame[name].dtype.kind == "O" and frame[name].astype("str").str.len().max() > _MAX_CELL_LENGTH:
            raise InputError(f"Cannot write {path}: a text in the column {name} is too long for a cell. Use CSV.")


def _write_workbook(frame: pd.DataFrame, path: Path, dialect: Dialect) -> None:
    # Rows are spooled to disk on their way. They may be private, so that happens beside their destination.
    packed = io.BytesIO()  # An archive that meets a full disk would print a traceback when it is collected.
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as spool,
        xlsxwriter.Workbook(packed, {"constant_memory": True, "tmpdir": spool}) as book,
        progress.task("Writing rows", len(frame), logged=False) as advance,
    ):
        try:
            sheet = book.add_worksheet(dialect.sheet)
        except xlsxwriter.exceptions.InvalidWorksheetName:
            sheet = book.add_worksheet()  # Other programs write names that Excel would not.
        sheet.freeze_panes(1, 0)
        for place, name in enumerate(frame):
            sheet.write_string(0, place, str(name), book.add_format({"bold": True}))
        writers = [_cell_writer(book, sheet, place, frame[name]) for place, name in enumerate(frame)]
        for number, row in enumerate(frame.itertuples(index=False, name=None), start=1):
            for place, cell in enumerate(row):
                if not pd.isna(cell):
                    writers[place](number, place, cell)
            advance(1)
    path.write_bytes(packed.getbuffer())


def _cell_writer(book: Any, sheet: Any, place: int, cells: pd.Series) -> Callable[[int, int, Any], Any]:
    """Each cell is written as its column's type, so that text is never taken for a formula or a link."""
    if cells.dtype.kind == "M":
        has_times = (cells > cells.dt.normalize()).any()
        style = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss" if has_times else "yyyy-mm-dd"})
        sheet.set_column(place, place, _DATE_COLUMN_WIDTH)
        return lambda row, column, cell: (
            sheet.write_datetime(row, column, cell, style)
            if cell >= _FIRST_SHEET_DATE
            else sheet.write_string(row, column, cell_text(cell))
        )
    if cells.dtype.kind == "O":
        return lambda row, column, cell: sheet.write_string(row, column, cell_text(cell))
    return sheet.write_boolean if cells.dtype.kind == "b" else sheet.write_number
