"""Scanning an .xlsx file's XML for what calamine does not report: a sheet's true size, and hidden content."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree import ElementTree

import numpy as np
from xlsxwriter.utility import xl_cell_to_rowcol

from truing.data.files import MEGABYTE
from truing.data.limits import refuse_large_unpacked, refuse_many_cells

_CHUNK = 4 * MEGABYTE
_LAST_COLUMN = 16_384
_TAG = rb"<(?:\w+:)?"
# A sheet has millions of cells, and these patterns go through them several times as fast as an XML parser.
_FILLED_CELL = re.compile(_TAG + rb"""c\s(?:[^<>]*?\s)?r\s*=\s*["']([A-Za-z]+)(\d+)["'][^<>]*+(?<!/)>""")
_UNPLACED_CELL = re.compile(_TAG + rb"c(?=[\s/>])(?![^<>]*\sr\s*=)")
_SHARED_TEXT = re.compile(rb"""t=["']s["'][^<>]*+>\s*+<[\w:]++>(\d{1,9})<""")
_ROW_OR_COLUMN = re.compile(_TAG + rb"(row|col)(\s[^<>]*+)>")
_ATTRIBUTE = re.compile(rb"""\s(\w+)\s*=\s*["']([^"']*)""")
_UNCOMPUTED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_HIDDEN_PARTS = {
    "xl/pivotcache/pivotcacherecords": "a pivot table's own copy of its source rows",
    "xl/externallinks/": "cells copied from a linked workbook",
    "xl/embeddings/": "an embedded file",
    "xl/comments": "comments on cells",
}


@dataclass
class SheetScan:
    """What a sheet hides, and its count of formulas without a result. Rows and columns are numbered from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    uncomputed: int = 0


def hidden_parts(archive: zipfile.ZipFile) -> list[str]:
    parts = [part.lower() for part in archive.namelist()]
    return [what for start, what in _HIDDEN_PARTS.items() if any(part.startswith(start) for part in parts)]


def scan_sheet(archive: zipfile.ZipFile, sheet: str, name: str) -> SheetScan:
    """Refuses a sheet that is too large to load: calamine fills the whole rectangle between its farthest cells."""
    scan, lengths = SheetScan(), _shared_lengths(archive)
    height = width = unplaced = row = text_size = 0
    for chunk in _chunks(archive, _sheet_part(archive, sheet)):
        if cells := _FILLED_CELL.findall(chunk):
            letters, numbers = (set(part) for part in zip(*cells, strict=True))
            height = max(height, *map(int, numbers))
            width = max(width, *(xl_cell_to_rowcol(f"{column.decode().upper()}1")[1] + 1 for column in letters))
        if _UNPLACED_CELL.search(chunk):
            unplaced = max(unplaced, *(len(_UNPLACED_CELL.findall(cells)) for cells in chunk.split(b"row>")))
        text_size += int(lengths.take(np.array(_SHARED_TEXT.findall(chunk), dtype=int), mode="clip").sum())
        scan.uncomputed += len(_UNCOMPUTED.findall(chunk))
        for tag, written in _ROW_OR_COLUMN.findall(chunk):
            given = dict(_ATTRIBUTE.findall(written))
            is_hidden = given.get(b"hidden") in (b"1", b"true") or float(given.get(b"ht", given.get(b"width", 1))) == 0
            if tag == b"row":
                row = int(given.get(b"r", row + 1))
                scan.hidden_rows.update([row] if is_hidden else [])
            elif is_hidden:
                scan.hidden_columns.update(range(int(given[b"min"]), min(int(given[b"max"]), _LAST_COLUMN) + 1))
    # A cell that does not say where it is follows the one before it.
    refuse_many_cells(name, max(height, row) if unplaced else height, width + unplaced)
    refuse_large_unpacked(name, text_size)
    return scan


def _sheet_part(archive: zipfile.ZipFile, sheet: str) -> str:
    links = ElementTree.fromstring(archive.read(_part(archive, "xl/_rels/workbook.xml.rels")))
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    book = ElementTree.fromstring(archive.read(_part(archive, "xl/workbook.xml")))
    entry = {found.get("name"): found for found in book.iterfind(".//{*}sheet")}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in entry.items()}["id"]
    return _part(archive, posixpath.normpath(posixpath.join("/xl", targets[link])).lstrip("/"))


def _part(archive: zipfile.ZipFile, wanted: str) -> str:
    return next((part for part in archive.namelist() if part.replace("\\", "/").lower() == wanted.lower()), wanted)


def _shared_lengths(archive: zipfile.ZipFile) -> np.ndarray:
    """The length of each shared string, which is stored once and copied into every cell that uses it."""
    part, lengths = _part(archive, "xl/sharedStrings.xml"), []
    if part in archive.namelist():
        with archive.open(part) as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag.rpartition("}")[2] == "si":
                    lengths.append(sum(map(len, element.itertext())))
                    element.clear()
    return np.array([*lengths, 0])


def _chunks(archive: zipfile.ZipFile, part: str) -> Iterator[bytes]:
    """Pieces that end where a row does, so that no cell is cut in two."""
    rest = b""
    with archive.open(part) as file:
        while block := file.read(_CHUNK):
            whole, end, rest = (rest + block).rpartition(b"row>")
            yield whole + end
    yield rest
