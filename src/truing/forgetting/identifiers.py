"""A person's identifiers: finding them in their own rows, and then in everyone else's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from truing.data.facts import FACT_COLUMNS
from truing.data.files import clean
from truing.data.records import Record
from truing.forgetting.selection import comparable, flattened
from truing.forgetting.telling import FUNCTION_WORDS

REMOVED = "[removed]"

_PERSON = re.compile(
    r"name|mail|phone|mobile|address|street|birth|account|iban|card|passport|ssn|login|handle|user|customer|client"
    r"|patient|member|person|employee|student|(?:^|[_.])(?:ip|tel|dob)$"
)
_ID = re.compile(r"(?:^|[_.])(?:id|index)$")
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
# Other rows that may hold a value before it counts as everyone's: in a small file, and in a large one.
_FEW, _STRAY_MENTIONS = 3, 10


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


def identifiers_of(own: Sequence[Record], others: Sequence[Record], given: Iterable[str]) -> tuple[Identifiers, int]:
    """What the person's columns hold, and the addresses, numbers, codes and names that their text holds.

    Also returns how many candidates were taken to be someone else's, or everyone's.
    """
    theirs = {(column, comparable(value)) for record in others for column, value in _personal_cells(record)}
    cells = {cell for record in own for cell in _personal_cells(record)}
    # A short number that changes from row to row counts the rows, and names no one.
    values_in = Counter(column for column, _ in cells)
    cells = {(column, value) for column, value in cells if not (_is_short_number(value) and values_in[column] > 1)}
    in_cells = {value for _, value in cells}
    sure = {value for column, value in cells if (column, comparable(value)) not in theirs}
    texts, other_texts = ([text_of(record) for record in records] for records in (own, others))
    written = {found for text in texts for found in _PATTERNS.findall(text)} | _names(texts)
    others_values = {value for _, value in theirs}
    doubtful = {value for value in written - in_cells if comparable(value) not in others_values}
    doubtful |= set(filter(_is_short_number, sure))
    most = max(_FEW, min(max(_STRAY_MENTIONS, 2 * len(own)), len(others) // 2))
    common = {value for value in doubtful if _rows_holding(value, other_texts, most + 1) > most}
    candidates = {value for value in in_cells | written if len(value) >= _SHORTEST}
    found = candidates & ((sure | doubtful) - common)
    return Identifiers([*found, *(clean(value, "--identifiers") for value in given)]), len(candidates - found)


def text_of(record: Record) -> str:
    """Every text and number in the row, in whatever column or role, but for ids such as that of the row itself."""
    cells = {name: value for name, value in record.cells.items() if not _ID.search(name) or _PERSON.search(name)}
    return clean("\n".join(_texts(cells)), record.place)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
    elif isinstance(value, str | int | float):
        yield str(value)


def _rows_holding(value: str, texts: Sequence[str], enough: int) -> int:
    return sum(1 for _ in islice(filter(re.compile(_pattern(value)).search, texts), enough))


def _is_short_number(value: str) -> bool:
    return value.isdigit() and len(value) < _FEWEST_DIGITS_OF_A_PHONE


def _personal_cells(record: Record) -> Iterator[tuple[str, str]]:
    cells = {name: clean(str(value), record.place).strip() for name, value in flattened(record.cells)}
    parts: dict[str, str] = {}
    for name, value in cells.items():
        if re.search(r"(?:first|given)_?name$", name):
            parts["first"] = value  # Many people share one.
        elif name not in FACT_COLUMNS and (_PERSON.search(name) or (_ID.search(name) and not value.isdigit())):
            parts |= {"last": value} if re.search(r"(?:last|family|sur)_?name$", name) else {}
            yield name, value.removesuffix(".0")
    if len(parts) == 2:
        yield "whole name", f"{parts['first']} {parts['last']}"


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
