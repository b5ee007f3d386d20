"""Writing a table in the format that its file name asks for, with text that no spreadsheet will run."""

import csv
import io
from pathlib import Path

import pandas as pd
import xlsxwriter

from truing.core.errors import InputError
from truing.core.files import replacing
from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from truing.data.tables.cells import BOOLEANS, cell_text, guarded
from truing.data.tables.grid import Dialect
from truing.data.tables.table import Table

_SEPARATORS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_MOST_SHEET_ROWS = 1_048_575
_LONGEST_SHEET_TEXT = 32_767
_DATE_COLUMN_WIDTH = 19


def write_table(frame: pd.DataFrame, path: Path, like: Table | None = None) -> None:
    """The file appears whole or not at all. `like` lends its separator, decimal mark, line ends or sheet name."""
    dialect, suffix = like.dialect if like else Dialect(), path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES and suffix != ".xlsx":
        raise InputError(f"Cannot write {path}: the one kind of workbook that truing writes is .xlsx. Name it so.")
    with replacing(path) as partial:
        if suffix == ".xlsx":
            partial.write_bytes(_workbook(_with_booleans(frame), dialect, path))
        elif suffix in PARQUET_SUFFIXES:
            _with_booleans(frame).to_parquet(partial, index=False)
        else:
            _write_text(frame, partial, dialect, dialect.separator or _SEPARATORS.get(suffix, ","))


def _write_text(frame: pd.DataFrame, path: Path, dialect: Dialect, separator: str) -> None:
    texts = [name for name in frame if frame[name].dtype.kind == "O"]
    frame.assign(**{name: guarded(frame[name].astype("str")) for name in texts}).to_csv(
        path,
        header=list(guarded(pd.Series(frame.columns, dtype="str"))),
        index=False,
        sep=separator,
        decimal=dialect.decimal,
        encoding=dialect.encoding,
        lineterminator=dialect.line_end,
        # Between spaces an empty cell shows only in quotes.
        quoting=csv.QUOTE_NONNUMERIC if separator == " " else csv.QUOTE_MINIMAL,
    )


def _with_booleans(frame: pd.DataFrame) -> pd.DataFrame:
    """A `Table` holds truth values as text, and these formats have a type for them."""
    texts = {name: frame[name].dropna() for name in frame if frame[name].dtype.kind == "O"}
    truths = {name: text == "True" for name, text in texts.items() if text.isin(list(BOOLEANS.values())).all()}
    return frame.assign(**{name: truth.astype("boolean") for name, truth in truths.items()})


def _workbook(frame: pd.DataFrame, dialect: Dialect, path: Path) -> bytes:
    if len(frame) > _MOST_SHEET_ROWS:
        raise InputError(f"Cannot write {path}: a sheet holds at most {_MOST_SHEET_ROWS:,} rows. Use CSV or Parquet.")
    content = io.BytesIO()
    # In memory, or private rows would pass through temporary files.
    with xlsxwriter.Workbook(content, {"in_memory": True, "remove_timezone": True}) as book:
        try:
            sheet = book.add_worksheet(dialect.sheet)
        except xlsxwriter.exceptions.InvalidWorksheetName:
            sheet = book.add_worksheet()  # OpenDocument allows names that Excel does not.
        sheet.freeze_panes(1, 0)
        for place, name in enumerate(frame):
            sheet.write_string(0, place, str(name), book.add_format({"bold": True}))
            cells, style = frame[name].reset_index(drop=True).dropna(), None
            if cells.dtype.kind == "M":
                has_times = (cells != cells.dt.normalize()).any()
                style = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss" if has_times else "yyyy-mm-dd"})
                sheet.set_column(place, place, _DATE_COLUMN_WIDTH)
            elif cells.dtype.kind == "O":
                cells = cells.map(cell_text)
                if any(len(text) > _LONGEST_SHEET_TEXT for text in cells):
                    raise InputError(f"Cannot write {path}: a text in {name} is too long for a cell. Use CSV.")
            # Each cell is written as its own type, so that text is never taken for a formula or a link.
            writers = {"M": sheet.write_datetime, "O": sheet.write_string, "b": sheet.write_boolean}
            write = writers.get(frame[name].dtype.kind, sheet.write_number)
            for row, cell in cells.items():
                write(row + 1, place, cell, style)
    return content.getvalue()
