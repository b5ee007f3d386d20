"""The bounds file: each column's range or categories, which must be public knowledge and not read off the rows."""

import datetime
import math
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, ValidationError

from truing.core.errors import InputError, Problems, suggest
from truing.data.structured import read_toml
from truing.data.tables import Table
from truing.data.tables.cells import as_text, is_number
from truing.privacy.rebalancing.domains import Categories, Domain, Range

MAX_CATEGORIES = 200
MAX_DECIMALS = 15
MAX_STEPS = 2**53
_DEFAULT_DIGITS = 4
_MAX_ROWS_PER_PERSON = 10_000
_KEYS = ("confirmed", "rows_per_person", "columns")
_FORMS = 'Write { min = 0, max = 120, decimals = 0 } or { categories = ["yes", "no"] }.'


@dataclass(frozen=True)
class Bounds:
    columns: dict[str, Domain]
    """In the table's order. A column that is not here is not released."""
    rows_per_person: int


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    min: StrictInt | StrictFloat | Annotated[datetime.date, Field(strict=True)] | None = None
    max: StrictInt | StrictFloat | Annotated[datetime.date, Field(strict=True)] | None = None
    decimals: Annotated[StrictInt, Field(ge=0, le=MAX_DECIMALS)] | None = None
    categories: Annotated[list[str | StrictBool | StrictInt | StrictFloat], Field(min_length=1)] | None = None
    missing: StrictBool = False


def read_bounds(source: Any, table: Table, label: str | None, person_id: str | None) -> Bounds:
    """Reads a TOML file, or a dict of the same shape, and reports all its faults together."""
    if not isinstance(source, Path | dict):
        raise InputError(f"--bounds takes the path of a TOML file, and got a {type(source).__name__}.")
    name, content = (str(source), read_toml(source)) if isinstance(source, Path) else ("bounds", source)
    columns: dict[str, Domain | None] = {}
    with Problems() as problems:
        for key in content:
            if key not in _KEYS:
                problems.add(f"{name}: there is no key {key!r}. {suggest(key, _KEYS)}")
        if content.get("confirmed") is not True:
            problems.add(
                f"{name} is not confirmed. Check that each of its ranges and categories is public knowledge, "
                "since the guarantee does not cover them. Then set confirmed = true."
            )
        rows_per_person = problems.attempt(_rows_per_person, content.get("rows_per_person"), name, person_id)
        if not isinstance(entries := content.get("columns"), dict):
            raise InputError(f"{name} has no table headed [columns]. Name a file that does not exist, for a template.")
        for key, entry in entries.items():
            if (column := problems.attempt(_column, table, key, name)) is None:
                continue
            if column == person_id:
                problems.add(f"{name}: the column {column} names the person, so it cannot be released. Remove it.")
            elif column in columns:
                problems.add(f"{name}: the column {column} is listed twice. Remove its line.")
            else:
                columns[column] = problems.attempt(_domain, entry, table.frame[column], f"{name}, column {column}")
        classes = columns.get(label or "")
        if label and (label not in columns or (classes and not (isinstance(classes, Categories) and classes.size > 1))):
            problems.add(f"{name} must list the classes of {label}, two or more, as its categories.")
        if not set(columns) - {label}:
            problems.add(
                f"{name} lists no column{f' besides {label}' if label else ''}. Add those to release. {_FORMS}"
            )
    return Bounds({column: domain for column in table.frame if (domain := columns.get(column))}, rows_per_person or 1)


def default_decimals(low: float, high: float) -> int:
    """Enough to tell ten thousand values of the range apart."""
    return min(max(0, _DEFAULT_DIGITS - math.floor(math.log10(high - low))), MAX_DECIMALS)


def _rows_per_person(given: Any, name: str, person_id: str | None) -> int:
    if given is None and not person_id:
        return 1
    if type(given) is not int or not 1 <= given <= _MAX_ROWS_PER_PERSON:
        raise InputError(f"{name} must say how many rows of one person to use, as in rows_per_person = 3.")
    if given > 1 and not person_id:
        raise InputError(f"{name} allows {given} rows for each person. Add --person-id, to say whose rows they are.")
    return given


def _column(table: Table, key: str, name: str) -> str:
    try:
        return table.column(key)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _domain(given: Any, values: pd.Series, place: str) -> Domain:
    try:
        entry = _Entry.model_validate(given)
    except ValidationError as error:
        key = "".join(map(str, error.errors()[0]["loc"][:1]))
        if key and key not in _Entry.model_fields:
            raise InputError(f"{place}: there is no key {key!r}. {suggest(key, _Entry.model_fields)}") from None
        raise InputError(f"{place}: {key or 'it'} cannot be {given[key] if key else given!r:.60}. {_FORMS}") from None
    if entry.categories and (entry.min, entry.max, entry.decimals) == (None, None, None):
        domain: Domain = _categories(entry.categories, entry.missing, values, place)
    elif entry.min is not None and entry.max is not None and not entry.categories:
        domain = _range(entry.min, entry.max, entry, values, place)
    else:
        raise InputError(f"{place}: give either min and max, or categories. {_FORMS}")
    # A typo would otherwise cost the whole budget.
    if domain.is_outside(values).sum() > values.count() / 2:
        raise InputError(f"{place}: most of the column's values lie outside these. Check their units and spelling.")
    return domain


def _categories(given: list[Any], missing: bool, values: pd.Series, place: str) -> Categories:
    names = as_text(pd.Series(given, dtype=object))
    if len(names) > MAX_CATEGORIES or not names.is_unique or (names == "").any():
        raise InputError(f"{place}: give at most {MAX_CATEGORIES} categories, each once and none of them empty.")
    are_numbers = values.dtype.kind in "if"
    if values.dtype.kind == "M" or (are_numbers and not all(map(is_number, given))):
        fix = "numbers, without quotes" if are_numbers else "dates as a range: { min = 2020-01-01, max = 2024-12-31 }"
        raise InputError(f"{place}: these categories do not fit the column. Give its {fix}.")
    # By the bounds alone: one person's stray word makes the column text, and must not show in the release's types.
    return Categories(tuple(names), missing, all(map(is_number, given)))


def _range(low: Any, high: Any, entry: _Entry, values: pd.Series, place: str) -> Range:
    are_dates = values.dtype.kind == "M"
    if values.dtype.kind == "O":
        raise InputError(f"{place}: this column holds text, so it has no range. Give its categories.")
    if any(isinstance(end, datetime.date) != are_dates for end in (low, high)):
        raise InputError(f"{place}: min and max must be {'dates, as in 2020-01-31' if are_dates else 'numbers'}.")
    if are_dates:
        low, high = ((end - datetime.date(1970, 1, 1)).days for end in (low, high))
    if not low < high:
        raise InputError(f"{place}: min must be below max. For a column with one value, give it as a category.")
    decimals = 0 if are_dates else default_decimals(low, high) if entry.decimals is None else entry.decimals
    first, last = math.ceil(Decimal(str(low)).scaleb(decimals)), math.floor(Decimal(str(high)).scaleb(decimals))
    if first >= last or max(-first, last) > MAX_STEPS:
        fix = "more decimals" if first >= last else "fewer decimals, or larger units"
        raise InputError(f"{place}: this range cannot be written with {decimals} decimals. Give it {fix}.")
    return Range(first, last, decimals, entry.missing, are_dates)
