"""Delimited text whose columns are not known beforehand: finding its separator, and splitting it."""

import re
from collections import Counter
from itertools import islice, zip_longest
from pathlib import Path

import pandas as pd

from truing.core import progress
from truing.core.errors import InputError
from truing.data.delimited import split_rows
from truing.data.files import decode_with_codec, plain_lines, read_bytes
from truing.data.tables.grid import Dialect, Grid
from truing.data.tables.limits import refuse_many_cells

# A comma is also a decimal mark, so it loses a tie. The rare ones also occur inside cells, so they are asked last.
_USUAL_SEPARATORS = "\t;|,"
_RARE_SEPARATORS = "\x1f\x01~^ :"
_SAMPLE_CHARACTERS = 500_000
_SAMPLE_ROWS = 200
_ROWS_AT_A_TIME = 5_000
_NAMED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*(?=\n)', re.IGNORECASE)
_OTHER_TEXT = re.compile(r'\s*(?:(?P<markup><(?:\?xml|!doctype|html|table))|\{\s*"|\[\s*[\[{])', re.IGNORECASE)


def read_delimited(path: Path, opening: bytes, suffix: str) -> Grid:
    raw, codec = decode_with_codec(read_bytes(path), path)
    text = plain_lines(raw, path)
    if other := _OTHER_TEXT.match(text):
        what = "a web page or XML" if other["markup"] else "JSON"
        raise InputError(f"{path} holds {what}. Save the table in it as CSV, .xlsx or Parquet.")
    if named := _NAMED_SEPARATOR.match(text):
        separator, text = named[1], text[named.end() :]
    else:
        separator = _find_separator(text[:_SAMPLE_CHARACTERS], path)
    # Excel reads UTF-8 only after a byte-order mark, so a copy needs one unless this file was UTF-8 without it.
    is_bare_utf8 = codec == "utf_8" and not raw.startswith("\ufeff")
    dialect = Dialect(
        suffix=suffix,
        separator=separator,
        encoding="utf-8" if is_bare_utf8 else "utf-8-sig",
        line_end="\r\n" if b"\r" in opening else "\n",
    )
    return Grid(str(path), _split(text, separator, path), dialect)


def _find_separator(sample: str, path: Path) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def agreement(separator: str) -> float:
        widths = [len(cells) for _, cells in islice(split_rows(sample, separator, path, strict=False), _SAMPLE_ROWS)]
        alike = max(Counter(width for width in widths if width > 1).values(), default=0)
        return alike / max(1, len(widths))

    usual, rare = (max(separators, key=agreement) for separators in (_USUAL_SEPARATORS, _RARE_SEPARATORS))
    if agreement(usual) < 0.5 and agreement(rare) > 0.9:
        return rare
    return usual if agreement(usual) else ","


def _split(text: str, separator: str, path: Path) -> pd.DataFrame:
    """A few rows at a time, since Python strings take several times the room of a packed column."""
    rows = split_rows(text, separator, path)
    parts, height, width, last_line = [], 0, 0, 0
    with progress.task(f"Reading {path.name}", text.count("\n") + 1, logged=False) as advance:
        while batch := dict(islice(rows, _ROWS_AT_A_TIME)):
            height, width = height + len(batch), max(width, *map(len, batch.values()))
            refuse_many_cells(str(path), height, width)
            columns = (pd.array(cells, dtype="str") for cells in zip_longest(*batch.values()))
            parts.append(pd.DataFrame(dict(enumerate(columns)), index=list(batch)))
            advance(max(batch) - last_line)
            last_line = max(batch)
    if not parts:
        raise InputError(f"{path} holds separators and no cells. Add its content, or name another file.")
    return pd.concat(parts).astype("str")
