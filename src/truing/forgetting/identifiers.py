"""A person's identifiers: finding them in their own rows, and then in everyone else's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truing.data.facts import FACT_COLUMNS
from truing.data.files import clean
from truing.data.records import Record
from truing.forgetting.selection import comparable, flattened
from truing.forgetting.telling import FUNCTION_WORDS

REMOVED = "[removed]"

_PERSONAL_COLUMN = re.compile(
    r"name|mail|phone|mobile|address|street|birth|account|iban|card|passport|ssn|login|handle|user|customer|client"
    r"|patient|(?:^|[_.])(?:id|ip|tel|dob)$"
)
_ADDRESS = r"[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64})+"
_LONG_NUMBER = r"(?<![\w.,-])(?!\d{4}-\d\d-\d\d\b)\+?\d(?:[ ()./-]{0,2}\d){6,20}(?!\w)"
_CODE = r"\b(?=[A-Z-]{0,30}\d)(?=[\d-]{0,30}[A-Z])[A-Z\d][A-Z\d-]{4,32}[A-Z\d]\b"
_PATTERNS = re.compile(f"{_ADDRESS}|{_LONG_NUMBER}|{_CODE}")
_WORD_PAIR = re.compile(r"(?=\b([^\W\d_]{2,30}(?:-[^\W\d_]{2,30})?) ([^\W\d_]{2,30}(?:-[^\W\d_]{2,30})?)\b)")
_GREETINGS = frozenset(
    {"dear", "hello", "hi", "thanks", "thank", "good", "kind", "best", "please", "mr", "mrs", "ms", "dr"}
)
_SHORTEST = 4
_FEWEST_DIGITS_OF_A_PHONE = 7
_MOST_STRAY_MENTIONS = 2


class Identifiers:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = sorted({value.strip() for value in values} - {""}, key=lambda value: (-len(value), value))
        self._pattern = re.compile("|".join(map(_pattern, self.values)) or "(?!)")

    def spans(self, text: str) -> list[tuple[int, int]]:
        return [found.span() for found in self._pattern.finditer(text)]

    def found_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def masked(self, text: str) -> str:
        return self._pattern.sub(REMOVED, text)

    def leaked_by(self, reply: str, shown: str) -> bool:
        """An identifier that the prompt holds is no leak."""
        return any(not Identifiers([found]).found_in(shown) for found in self.found_in(reply))


def identifiers_of(own: Sequence[Record], others: Sequence[Record], given: Iterable[str]) -> Identifiers:
    """What the person's columns hold, and the addresses, numbers, codes and names that their text holds.

    A value that other people's columns hold too is not theirs, nor is one that many other rows' text holds.
    """
    theirs = {comparable(value) for record in others for value in _personal_cells(record)}
    cells = {value for record in own for value in _personal_cells(record)}
    texts = [text_of(record) for record in own]
    written = {found for text in texts for found in _PATTERNS.findall(text)} | _names(texts)
    everyone, most = "\x00".join(map(text_of, others)), max(_MOST_STRAY_MENTIONS, len(own) // 2)
    rare = {value for value in written - cells if len(Identifiers([value]).spans(everyone)) <= most}
    found = (value for value in cells | rare if len(value) >= _SHORTEST and comparable(value) not in theirs)
    return Identifiers([*found, *(clean(value, "--identifiers") for value in given)])


def text_of(record: Record) -> str:
    """Every text in the row, in whatever column or role."""
    return clean("\n".join(_texts(record.cells)), record.place)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
    elif isinstance(value, str):
        yield value


def _personal_cells(record: Record) -> Iterator[str]:
    cells = {name: clean(str(value), record.place).strip() for name, value in flattened(record.cells)}
    parts: dict[str, str] = {}
    for name, value in cells.items():
        if re.search(r"(?:first|given)_?name$", name):
            parts["first"] = value  # Many people share one.
        elif name not in FACT_COLUMNS and _PERSONAL_COLUMN.search(name):
            parts |= {"last": value} if re.search(r"(?:last|family|sur)_?name$", name) else {}
            yield value.removesuffix(".0")
    if len(parts) == 2:
        yield f"{parts['first']} {parts['last']}"


def _names(texts: Sequence[str]) -> set[str]:
    """Two capitalised words that stand together in at least half of the person's rows."""
    rows: dict[str, set[int]] = defaultdict(set)
    for index, text in enumerate(texts):
        for pair in _WORD_PAIR.findall(text):
            if all(word[0].isupper() and word.casefold() not in FUNCTION_WORDS | _GREETINGS for word in pair):
                rows[" ".join(pair)].add(index)
    return {name for name, found in rows.items() if 2 * len(found) >= len(texts)}


def _pattern(value: str) -> str:
    """A long number may be grouped in any way. A lone word keeps its capital, or Bill would match every bill."""
    digits = re.sub(r"\D", "", value)
    if len(digits) >= _FEWEST_DIGITS_OF_A_PHONE and not re.search(r"[^\W\d]", value):
        return r"(?<![\w+(])[+(]?" + r"[ ()./-]{0,2}".join(digits) + r"(?!\w)"
    spelt = r"\s+".join(map(re.escape, value.split()))
    body = f"{spelt}|{spelt.upper()}" if value.isalpha() and value.istitle() else f"(?i:{spelt})"
    # An ASCII boundary, since scripts without spaces have no other. A decimal such as 1041.50 is another number.
    return rf"(?<![A-Za-z0-9])(?<!\d[.,])(?:{body})(?![A-Za-z0-9]|[.,]\d)"
