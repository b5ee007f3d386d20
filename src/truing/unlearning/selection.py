"""Selects rows by `--where`, and rejects a forget set that overlaps the retain or holdout set."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from truing.core.errors import InputError, suggest
from truing.core.wording import count, flag
from truing.data.cells import column_key
from truing.data.facts import FACT_COLUMNS
from truing.data.files import clean
from truing.data.records import Record
from truing.data.sensitive import Matcher
from truing.data.sensitive.forms import name_words, national_number
from truing.data.sensitive.normalizing import folded

Wanted = dict[str, set[str]]
"""The values that select a row, by column."""

_WHOLE_NUMBER = re.compile(r"'?-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.0)?")
_PHONE = re.compile(r"phone|mobil|(?:^|[_.])(?:tel|cell|fax)")
_LISTED = r"(?=[\w.+-]*[\d@])[\w.+@-]{1,80}"
_LIST = re.compile(rf"""\s*\[['"]?{_LISTED}['"]?\]\s*|[\s\['"]*{_LISTED}(?:['"]?\s*[,;|]\s*['"]?{_LISTED})+[\s\]'"]*""")


def selected(records: Sequence[Record], where: Sequence[str], name: str) -> list[bool]:
    """Refuses conditions that select no row, or all. `name` is that of the rows' source."""
    columns = dict.fromkeys(column for record in records for column, _ in flattened(record.cells))
    for column in wanted_by(where):
        if column not in columns:
            raise InputError(f"--where: {name} has no column {column!r}. {suggest(column, columns)}")
    chosen = matching(records, where)
    if not any(chosen):
        raise InputError(f"--where selects no row of {name}, so there is nothing to forget. Check the value.")
    if all(chosen):
        raise InputError(f"--where selects every row of {name}, so there is nothing to retain. Give the whole file.")
    return chosen


def matching(records: Sequence[Record], where: Sequence[str]) -> list[bool]:
    """A row must meet one of the conditions on each column. A cell that lists several values has each of them."""
    wanted = wanted_by(where)

    def is_wanted(record: Record) -> bool:
        cells = ((column, value) for column, value in flattened(record.cells) if column in wanted)
        return {column for column, value in cells if is_among(value, column, wanted)} == wanted.keys()

    return [is_wanted(record) for record in records]


def is_among(value: Any, column: str, wanted: Wanted) -> bool:
    """A column of phone numbers may have each with its country's code or without."""
    if comparable(value) in wanted.get(column, ()):
        return True
    number = national_number(str(value)) if _PHONE.search(column) else ""
    return bool(number) and number in map(national_number, wanted.get(column, ()))


def near_misses(records: Sequence[Record], where: Sequence[str]) -> list[Record]:
    """The rows whose cell holds the value beside other text, as C-1041 holds 1041."""
    matchers = {column: Matcher(values, personal=True) for column, values in wanted_by(where).items()}

    def is_near(record: Record) -> bool:
        cells = ((column, str(value)) for column, value in flattened(record.cells) if column in matchers)
        return {column for column, value in cells if matchers[column].is_in(value)} == matchers.keys()

    return list(filter(is_near, records))


def wanted_by(where: Sequence[str]) -> Wanted:
    wanted: Wanted = {}
    for condition in where:
        column, _, value = condition.partition("=")
        wanted.setdefault(".".join(map(column_key, column.split("."))), set()).add(comparable(value))
    return wanted


def flattened(cells: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """The plain cells. One inside an object is named as in `metadata.customer`, and a list gives each of its values."""
    for name, cell in cells.items():
        for value in _listed(cell):
            if isinstance(value, Mapping):
                yield from flattened(value, f"{within}{column_key(name)}.") if name not in FACT_COLUMNS else ()
            elif isinstance(value, str | int | float):
                yield within + column_key(name), value


def comparable(value: Any) -> str:
    """Without case and accents, and without what a spreadsheet adds to 1041 or takes from 01041."""
    text = " ".join(clean(str(value), "--where").split())
    if "," in text and (name := name_words(text.title())):
        text = " ".join(name)
    if _WHOLE_NUMBER.fullmatch(text := folded(text)):
        text = text.removesuffix(".0").replace(",", "").lstrip("'0") or "0"
    return text


def _listed(cell: Any) -> list[Any]:
    """A table writes a list of ids or addresses as text, as in [1041, 1044] and 1041;1044."""
    if isinstance(cell, str) and not _WHOLE_NUMBER.fullmatch(cell.strip()) and _LIST.fullmatch(cell):
        return re.findall(_LISTED, cell)
    if isinstance(cell, str) and cell.startswith('{"'):  # A table writes an object as text too.
        with suppress(ValueError, RecursionError):
            return [json.loads(cell)]
    return cell if isinstance(cell, list) else [cell]


def refuse_overlap(forget: Iterable[tuple[Any, str]], others: Iterable[tuple[Any, str]], option: str) -> None:
    """Each row is a pair: the key by which rows are equal, and its place in the file."""
    places = dict(forget)
    if shared := [(places[key], place) for key, place in others if key in places]:
        first, second = shared[0]
        raise InputError(
            f"--forget and {flag(option)} share {count(len(shared), 'row')}: {first} is the same as {second}. "
            "Remove each from one of the two."
        )
