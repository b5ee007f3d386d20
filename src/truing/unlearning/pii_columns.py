"""Detects the cells of a row that hold PII, by their column's name."""

import re
from collections.abc import Iterator

from truing.data.facts import FACT_COLUMNS
from truing.data.files import clean
from truing.data.records import Record
from truing.models.text.words import common_words
from truing.unlearning.selection import flattened

ID = re.compile(r"(?:^|[_.])(?:id|index)$")

_WHO = "user|customer|client|patient|member|person|employee|student|account|card"
_CONTACT = "mail|phone|mobile|address|street|birth|birthday|iban|passport|ssn|login|handle"
_PERSONAL = re.compile(
    rf"(?:name|{_CONTACT}|{_WHO}|(?:^|[_.])(?:ip|tel|dob))s?"
    r"(?:_?(?:id|no|nr|num|number|ref|code|key|date|line|home|work))?(?:_?\d)?$"
)
_OF_A_THING = re.compile(
    r"(?:^|[_.])(?:product|item|file|model|tool|function|plan|category|dataset|brand|shop|store|task|topic|source"
    r"|template|project|company|campaign|channel|queue|intent|split)_?name$"
)
_MARKUP = re.compile(r"</?\w{1,6}>|^\*\*|\*\*$")
_NO_VALUE = frozenset({"unknown", "none", "null", "nan", "n/a", "anonymous", "guest", "redacted", "true", "false"})


def personal_cells(record: Record) -> Iterator[tuple[str, str]]:
    parts: dict[str, str] = {}
    for name, cell in flattened(record.cells):
        value = _MARKUP.sub("", clean(str(cell), record.place)).strip()
        if name in FACT_COLUMNS or value.casefold() in _NO_VALUE or value in common_words():
            continue
        if re.search(r"(?:first|given)_?name$", name):
            parts["first"] = value  # Many people share one.
        elif is_personal(name) or (ID.search(name) and not value.isdigit()):
            parts |= {"last": value} if re.search(r"(?:last|family|sur)_?name$", name) else {}
            yield name, value.removesuffix(".0")
    if len(parts) == 2:
        yield "whole name", f"{parts['first']} {parts['last']}"


def is_personal(column: str) -> bool:
    """By its last word: `account_number` is, and `account_type` is not."""
    return bool(_PERSONAL.search(column)) and not _OF_A_THING.search(column)
