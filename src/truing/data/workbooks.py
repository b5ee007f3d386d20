"""Reading one sheet of an Excel workbook into a `Grid`, with a list of what the workbook hides."""

import io
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
from xlsxwriter.utility import xl_col_to_name

from truing.core import progress
from truing.core.errors import InputError, first_line, suggest
from truing.core.wording import count, some
from truing.data.cells import column_key, parse_number, value_text
from truing.data.files import OLD_OFFICE_SIGNATURE, ZIP_SIGNATURE, read_bytes
from truing.data.grid import Dialect, Grid, Row
from truing.data.limits import refuse_large_unpacked, refuse_many_cells
from truing.data.xlsx import SheetScan, hidden_parts, scan_sheet

_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError)
_DAMAGE_SEEN_LATE = (AttributeError, EOFError, LookupError, OSError, OverflowError, RuntimeError, ValueError)
_SAMPLE_ROWS = 50
_RECALCULATE = "Open it in a spreadsheet program and save it, to have them worked out."


def read_sheet(path: Path, sheet: str | None = None, known: Collection[str] = ()) -> Grid:
    """Without a `sheet`, reads the one with a `known` column name or, if no names are given, with rows of numbers."""
    with _reporting_damage(path), progress.task(f"Reading {path.name}", 1, logged=False):
        book = _Workbook(path)
        return book.grid(book.only_table(known) if sheet is None else book.named(sheet), known)


def damaged_error(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is damaged, or is no workbook: {reason}. Copy it again from its source, "
        "or open it in a spreadsheet program and save it as .xlsx or CSV."
    )


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        # A panic in Rust arrives as a class that cannot be imported, and is no Exception.
        if isinstance(error, _DAMAGE + _DAMAGE_SEEN_LATE) or type(error).__name__ == "PanicException":
            raise damaged_error(path, first_line(error)) from None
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

    def only_table(self, known: Collection[str]) -> str:
        """The one visible sheet that holds a table, beside any cover page or list of definitions."""
        if len(self._visible) == 1:
            return self._visible[0]
        filled = {name: rows for name in self._visible if (rows := _rows(self._load(name)[0], _SAMPLE_ROWS))}
        tables = [name for name, rows in filled.items() if _is_table(rows, known)]
        name, *rivals = tables = tables or list(filled) or (self._visible or self._names)[:1]
        if rivals and known:
            raise InputError(f"{self._path} has rows on the sheets {some(tables)}. Save one of them by itself.")
        if rivals:
            raise InputError(
                f"{self._path} has {count(len(tables), 'sheet')} that could be the table: {', '.join(tables)}. "
                "Name one with --sheet or, if this file is not the subject, save that sheet by itself."
            )
        if known and (others := [other for other in filled if other != name]):
            progress.say(f"Reading the sheet {name} of {self._path}, and not {some(others)}.")
        return name

    def grid(self, name: str, known: Collection[str]) -> Grid:
        sheet, scan = self._load(name)
        uncomputed = f"holds no result for {count(scan.uncomputed, 'formula')}"
        if scan.uncomputed and known:  # A prompt cannot count as missing.
            raise InputError(f"{self._path} {uncomputed}. {_RECALCULATE}")
        if not (sheet.start and (rows := _rows(sheet))):
            raise InputError(f"{self._path}, sheet {name}, is empty. Add its content, or name another sheet or file.")
        grid = Grid(str(self._path), Dialect(suffix=".xlsx", sheet=name), lambda: rows, lines=rows[-1].line)
        grid.hidden += [f"the hidden sheet {other}" for other in self._names if other not in self._visible]
        for index, column in enumerate(range(sheet.start[1], sheet.start[1] + sheet.width)):
            if column + 1 in scan.hidden_columns and any(row.cells[index] != "" for row in rows):
                grid.hidden.append(f"the hidden column {xl_col_to_name(column)} of sheet {name}")
        if lines := [row.line for row in rows if row.line in scan.hidden_rows]:
            grid.hidden.append(f"the hidden {grid.at(lines)} of sheet {name}")
        if self._package:
            grid.hidden += hidden_parts(self._package)
        else:
            grid.notes.append("An .xls file may hide rows and columns unnoticed. Save it as .xlsx to have them named.")
        if others := [other for other in self._visible if other != name]:
            grid.other_sheets = others
            grid.notes.append(f"Read the sheet {name}, and not {some(others)}. Choose another with --sheet.")
        if scan.uncomputed:
            grid.notes.append(f"The workbook {uncomputed}, which count as missing. {_RECALCULATE}")
        return grid

    def _open_package(self, content: bytes) -> zipfile.ZipFile:
        archive = zipfile.ZipFile(io.BytesIO(content))
        refuse_large_unpacked(str(self._path), sum(part.file_size for part in archive.infolist()))
        # Reading stops at a part's stated size, so one that understates it fails its checksum here.
        if broken := archive.testzip():
            raise damaged_error(self._path, f"its part {broken} fails its checksum")
        parts = {part.replace("\\", "/").lower() for part in archive.namelist()}
        if "xl/workbook.xml" not in parts:
            raise InputError(
                f"{self._path} is an archive or a workbook of another kind. Save the table as .xlsx or CSV."
            )
        return archive

    def _load(self, name: str) -> tuple[CalamineSheet, SheetScan]:
        place = f"{self._path}, sheet {name},"
        scan = scan_sheet(self._package, name, place) if self._package else SheetScan()
        sheet = self._book.get_sheet_by_name(name)
        refuse_many_cells(place, sheet.height, sheet.width)
        return sheet, scan


def _rows(sheet: CalamineSheet, most: int | None = None) -> list[Row]:
    """The rows that are not blank, numbered as on the screen."""
    numbered = enumerate(sheet.to_python(nrows=most), start=sheet.start[0] + 1) if sheet.start else ()
    return [Row(number, number, cells) for number, cells in numbered if any(str(cell).strip() for cell in cells)]


def _is_table(rows: list[Row], known: Collection[str]) -> bool:
    if known:
        return any(column_key(cell) in known for row in rows for cell in row.cells)
    with_numbers = sum(any(parse_number(value_text(cell).strip()) is not None for cell in row.cells) for row in rows)
    return min(len(rows), len(rows[0].cells)) > 1 and with_numbers >= len(rows) / 2
