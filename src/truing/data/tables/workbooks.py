"""Excel workbooks: choosing the sheet, and telling what else ships with it."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
from xlsxwriter.utility import xl_col_to_name

from truing.core import progress
from truing.core.errors import InputError, first_line, suggest
from truing.core.wording import count, some
from truing.data.delimited import column_key
from truing.data.files import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE, read_bytes
from truing.data.tables.cells import as_text
from truing.data.tables.grid import Dialect, Grid
from truing.data.tables.limits import refuse_large_unpacked, refuse_many_cells
from truing.data.tables.numbers import Numerals
from truing.data.tables.packages import Survey, stowaways, survey_sheet

_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError)
_DAMAGE_SEEN_LATE = (AttributeError, EOFError, LookupError, OSError, OverflowError, RuntimeError, ValueError)
_SAMPLE_ROWS = 50


def read_workbook(path: Path, sheet: str | None) -> Grid:
    with _naming_damage(path), progress.task(f"Reading {path.name}", 1, logged=False):
        book = _Workbook(path)
        return book.grid(book.only_table() if sheet is None else book.named(sheet))


def read_sheet_with(path: Path, known: Collection[str]) -> Grid:
    """For prompts and other text, where no option names a sheet. Of several, it takes the one with a known column."""
    with _naming_damage(path):
        return _Workbook(path).sheet_with(known)


def damaged(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is no workbook: {reason}. Copy it again from its source, "
        "or open it in a spreadsheet program and save it as .xlsx or CSV."
    )


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        # A panic in Rust arrives as a class that cannot be imported, and is no Exception.
        if isinstance(error, _DAMAGE + _DAMAGE_SEEN_LATE) or type(error).__name__ == "PanicException":
            raise damaged(path, first_line(error)) from None
        raise


class _Workbook:
    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_bytes(path)
        if content.startswith(OLD_OFFICE_SIGNATURE) and _ENCRYPTED in content:
            raise InputError(f"{path} is protected by a password. Save a copy without one.")
        self._package = self._open_package(content) if content.startswith(ZIP_SIGNATURE) else None
        self._book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = [sheet for sheet in self._book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        self._names = [sheet.name for sheet in sheets]
        self._visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]

    def named(self, wanted: str) -> str:
        alike = [name for name in self._names if column_key(name) == column_key(wanted)]
        numbered = {str(number): name for number, name in enumerate(self._visible, start=1)}
        if found := wanted if wanted in self._names else alike[0] if alike else numbered.get(wanted):
            return found
        raise InputError(f"{self._path} has no sheet called {wanted!r}. {suggest(wanted, self._names)}")

    def only_table(self) -> str:
        """The one visible sheet with rows of numbers. A cover page or a list of definitions has none."""
        if len(self._visible) == 1:
            return self._visible[0]
        filled = self._first_rows()
        tables = [name for name, cells in filled.items() if _share_with_numbers(cells) >= 0.5]
        tables = tables or list(filled) or self._names[:1]
        if len(tables) != 1:
            raise InputError(
                f"{self._path} has {count(len(tables), 'sheet')} that could be the table: {', '.join(tables)}. "
                "Name one with --sheet or, if this file is not the subject, save that sheet by itself."
            )
        return tables[0]

    def sheet_with(self, known: Collection[str]) -> Grid:
        filled = self._first_rows()
        if not filled:
            raise InputError(f"{self._path} is empty. Add its content, or name another file.")
        name, *rivals = [name for name, cells in filled.items() if _names_any(cells, known)] or filled
        if rivals:
            sheets = some([name, *rivals])
            raise InputError(f"{self._path} has rows on the sheets {sheets}. Save one of them by itself.")
        sheet, survey = self._load(name)
        if survey.uncomputed:
            raise InputError(
                f"{self._path} holds no result for {count(survey.uncomputed, 'formula')}. "
                "Open it in a spreadsheet program and save it, to have them worked out."
            )
        if others := [other for other in filled if other != name]:
            progress.say(f"Reading the sheet {name} of {self._path}, and not {some(others)}.")
        return self._grid(name, sheet, survey)

    def grid(self, name: str) -> Grid:
        return self._grid(name, *self._load(name))

    def _grid(self, name: str, sheet: CalamineSheet, survey: Survey) -> Grid:
        cells = _cells(sheet)
        if cells.empty:
            raise InputError(f"{self._path}, sheet {name}, is empty. Choose another with --sheet.")
        grid = Grid(str(self._path), cells, Dialect(suffix=".xlsx", sheet=name))
        grid.hidden += [f"the hidden sheet {other}" for other in self._names if other not in self._visible]
        columns = [place for place in cells if place + 1 in survey.hidden_columns and (cells[place] != "").any()]
        grid.hidden += [f"the hidden column {xl_col_to_name(place)} of sheet {name}" for place in columns]
        if rows := sorted(survey.hidden_rows.intersection(cells.index)):
            grid.hidden.append(f"the hidden {grid.at(rows)} of sheet {name}")
        if self._package:
            grid.hidden += stowaways(self._package)
        else:
            grid.notes.append("An .xls file may hide rows and columns unnoticed. Save it as .xlsx to have them named.")
        if others := [other for other in self._visible if other != name]:
            grid.notes.append(f"Read the sheet {name}, and not {some(others)}. Choose another with --sheet.")
        if survey.uncomputed:
            grid.notes.append(
                f"The workbook holds no result for {count(survey.uncomputed, 'formula')}, which count as missing. "
                "Open it in a spreadsheet program and save it, to have them worked out."
            )
        return grid

    def _first_rows(self) -> dict[str, pd.DataFrame]:
        """Of each visible sheet that holds anything."""
        samples = {name: _cells(self._load(name)[0], _SAMPLE_ROWS) for name in self._visible}
        return {name: cells for name, cells in samples.items() if not cells.empty}

    def _open_package(self, content: bytes) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(io.BytesIO(content))
        refuse_large_unpacked(str(self._path), sum(part.file_size for part in archive.infolist()))
        # Reading stops at a part's stated size, so one that understates it fails its checksum here.
        if broken := archive.testzip():
            raise damaged(self._path, f"its part {broken} fails its checksum")
        parts = {part.replace("\\", "/").lower() for part in archive.namelist()}
        if "xl/workbook.xml" not in parts:
            raise InputError(
                f"{self._path} is an archive or a workbook of another kind. Save the table as .xlsx or CSV."
            )
        return archive

    def _load(self, name: str) -> tuple[CalamineSheet, Survey]:
        place = f"{self._path}, sheet {name},"
        survey = survey_sheet(self._package, name, place) if self._package else Survey()
        sheet = self._book.get_sheet_by_name(name)
        refuse_many_cells(place, sheet.height, sheet.width)
        return sheet, survey


def _cells(sheet: CalamineSheet, most: int | None = None) -> pd.DataFrame:
    """The rows that are not blank, by their numbers on the screen, and their columns, by their places from 0."""
    if sheet.start is None:
        return pd.DataFrame()
    top, left = sheet.start
    numbered = enumerate(sheet.to_python(nrows=most), start=top + 1)
    rows = {number: row for number, row in numbered if any(map(_is_filled, row))}
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=range(left, left + sheet.width), dtype=object)


def _is_filled(cell: Any) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _names_any(cells: pd.DataFrame, known: Collection[str]) -> bool:
    return any(column_key(cell) in known for cell in cells.to_numpy().flat)


def _share_with_numbers(cells: pd.DataFrame) -> float:
    has_number = cells.apply(lambda column: Numerals.of(as_text(column)).is_number).any(axis="columns")
    return float(has_number.mean()) if min(cells.shape) > 1 else 0.0
