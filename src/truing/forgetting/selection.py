"""Which rows `--where` selects, and that no row stands on two sides."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truing.core.errors import InputError, suggest
from truing.core.wording import count, flag
from truing.data.delimited import column_key
from truing.data.files import clean
from truing.data.records import Record


def selected(records: Sequence[Record], where: Sequence[str], name: str) -> list[bool]:
    """Refuses conditions that select no row, or all. `name` is that of the rows' source."""
    columns = dict.fromkeys(column for record in records for column, _ in flattened(record.cells))
    for column in _wanted(where):
        if column not in columns:
            raise InputError(f"--where: {name} has no column {column!r}. {suggest(column, columns)}")
    chosen = matching(records, where)
    if not any(chosen):
        raise InputError(f"--where selects no row of {name}, so there is nothing to forget. Check the value.")
    if all(chosen):
        raise InputError(f"--where selects every row of {name}, so there is nothing to retain. Give the whole file.")
    return chosen


def matching(records: Sequence[Record], where: Sequence[str]) -> list[bool]:
    """A row must meet one of the conditions on each column."""
    wanted, rows = _wanted(where), (dict(flattened(record.cells)) for record in records)
    return [all(comparable(row.get(column, "")) in values for column, values in wanted.items()) for row in rows]


def _wanted(where: Sequence[str]) -> dict[str, set[str]]:
    wanted: dict[str, set[str]] = defaultdict(set)
    for condition in where:
        column, _, value = condition.partition("=")
        wanted[".".join(map(column_key, column.split(".")))].add(comparable(value))
    return wanted


def flattened(cells: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """The plain cells. One inside an object is named as in `metadata.customer`."""
    for name, value in cells.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{within}{column_key(name)}.")
        elif isinstance(value, str | int | float):
            yield within + column_key(name), value


def comparable(value: Any) -> str:
    """A spreadsheet may have made 1041.0 of 1041."""
    text = clean(str(value), "--where").strip().casefold()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdigit() else text


def refuse_overlap(forget: Iterable[tuple[Any, str]], others: Iterable[tuple[Any, str]], option: str) -> None:
    """Each row comes as what makes it the same as another, and its place."""
    places = dict(forget)
    if shared := [(places[key], place) for key, place in others if key in places]:
        first, second = shared[0]
        raise InputError(
            f"--forget and {flag(option)} share {count(len(shared), 'row')}: {first} is the same as {second}. "
            "Remove each from one of the two."
        )
