"""Writing a subset of a file's rows back byte for byte, with its encoding, line ends and header."""

import bisect
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.core.files import replacing
from truing.data.conversations import COLUMNS
from truing.data.delimited import split_delimited, split_rows
from truing.data.files import clean, decode_with_codec, is_pandas, normalize_lines, read_bytes
from truing.data.grid import Grid
from truing.data.layout import find_table
from truing.data.records import as_rows, is_blank, layout_of, parse_records, read_records, wrapping_key
from truing.data.structured import json_in_cell, json_spans

Edit = Callable[[str], str]
Span = tuple[int, int]

_JSON_VALUE = re.compile(r'("(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+)')
_LOST_IN_READING = re.compile(r"\r+(?=\n)|\ufeff")


class RowFile:
    """A source's `records`, read once, so that what is written back is what was read. A list becomes JSON Lines."""

    def __init__(self, source: Any, known: Collection[str] = COLUMNS) -> None:
        self._known = known
        if isinstance(source, Path):
            self.raw, self._encoding = decode_with_codec(read_bytes(source), source)
            self._path, self._text = source, normalize_lines(self.raw, source)
            self.records = parse_records(self._text, source, known)
        else:
            source = source if is_pandas(source) else as_rows(source)
            self.records = read_records(source, known)
            rows = (row for row in as_rows(source) if not is_blank(row))
            self._path, self._encoding = Path("data.jsonl"), "utf-8"
            self.raw = self._text = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
        self._layout = layout_of(self._text, self._path, known)

    def write(self, folder: Path, keep: Iterable[int], *, edit: Edit | None = None, edited: Iterable[int] = ()) -> Path:
        """Writes `content` to `data.<ext>`."""
        content = self.content(keep, edit=edit, edited=edited)
        path = folder / f"data{self._path.suffix or ('.jsonl' if self._layout == 'json' else '.txt')}"
        with replacing(path) as partial:
            partial.write_bytes(content)
        return path

    def content(self, keep: Iterable[int], *, edit: Edit | None = None, edited: Iterable[int] = ()) -> bytes:
        """The records at the indices `keep`, in their order in the source.

        `edit` is applied to each key, text and number of the `edited` ones. What it leaves alone keeps its bytes.
        """
        kept, changing = sorted(set(keep)), set(edited)
        if not kept:
            raise InputError(f"No row of {self._path} is left to write. Keep at least one.")
        grid = split_delimited(self._text, self._path, self._known) if self._layout == "delimited" else None
        raw, spans, separator = self.raw, self._raw_spans(grid), (grid and grid.dialect.separator) or ""
        # A total under the rows stays only while it adds up. Otherwise it would be read back as a row.
        last = len(self.records) - 1 if len(kept) == len(self.records) and not (edit and changing) else -1
        parts = [raw[: spans[0][0]]]
        for index in kept:
            start, end = spans[index]
            row = raw[start:end]
            parts.append(self._edited(row, edit, separator) if edit and index in changing else row)
            parts.append(raw[spans[last][1] :] if index == kept[-1] else raw[end : spans[index + 1][0]])
        try:
            return "".join(parts).encode(self._encoding)
        except UnicodeEncodeError as error:
            letter = ascii(error.object[error.start])
            raise InputError(
                f"{self._path} is {self._encoding} text, which lacks {letter}. Save it as UTF-8."
            ) from None

    def _raw_spans(self, grid: Grid | None) -> list[Span]:
        """The readers saw the text without carriage returns and byte-order marks, which shifts every position."""
        lost = [position for match in _LOST_IN_READING.finditer(self.raw) for position in range(*match.span())]
        read_before = [position - rank for rank, position in enumerate(lost)]
        spans = self._json_spans() if self._layout == "json" else self._line_spans(grid)
        return [
            (start + bisect.bisect_right(read_before, start), end + bisect.bisect_left(read_before, end))
            for start, end in spans
        ]

    def _line_spans(self, grid: Grid | None) -> Iterator[Span]:
        """Of the records, and then of any total."""
        lines = self._text.split("\n")
        if grid:
            layout = find_table(grid, self._known)
            rows = [(row.line, row.last_line) for row in chain(layout.body, layout.footer)]
        else:
            rows = [(number, number) for number, line in enumerate(lines, start=1) if line.strip()]
        starts = list(accumulate((len(line) + 1 for line in lines), initial=0))
        return ((starts[first - 1], starts[last] - 1) for first, last in rows)

    def _json_spans(self) -> list[Span]:
        text = self._text

        def value_at(span: Span) -> Any:
            return json.loads(text[slice(*span)])

        spans = list(json_spans(text))
        if len(spans) > 1:
            return spans
        start = spans[0][0]
        if text[start] == "{" and (key := wrapping_key(value_at(spans[0]), self._known)) is not None:
            parts = list(json_spans(text, start + 1))
            start = dict(zip(map(value_at, parts[::2]), parts[1::2], strict=True))[key][0]
        if text[start] != "[":
            return spans
        return [span for span in json_spans(text, start + 1) if not is_blank(value_at(span))]

    def _edited(self, row: str, edit: Edit, separator: str) -> str:
        def changed(value: str) -> str:
            """The edit sees text as the readers give it. JSON in a string, as a call's arguments are, stays valid."""
            if value.lstrip().startswith(("{", "[")) and json_in_cell(value):
                return _JSON_VALUE.sub(in_json, value)
            seen = clean(value, str(self._path))
            return value if (new := edit(seen)) == seen else new

        def in_json(match: re.Match[str]) -> str:
            literal = match[0]
            value = json.loads(literal) if literal.startswith('"') else literal
            new = changed(value)
            return literal if new == value else json.dumps(new, ensure_ascii=literal.isascii())

        if self._layout == "json":
            return _JSON_VALUE.sub(in_json, row)
        if self._layout == "lines":
            return changed(row)
        ((_, _, cells),) = split_rows(normalize_lines(row, self._path), separator, self._path)
        if (new_cells := [changed(cell) for cell in cells]) == cells:
            return row
        line = io.StringIO()
        csv.writer(line, delimiter=separator).writerow(new_cells)
        return line.getvalue().removesuffix("\r\n")
