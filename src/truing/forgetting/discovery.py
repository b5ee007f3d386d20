"""Which values in a person's rows identify them, and which are someone else's or everyone's."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from truing.data.facts import FACT_COLUMNS
from truing.data.files import clean
from truing.data.records import Record
from truing.data.sensitive import Matcher
from truing.data.sensitive.forms import FEWEST_DIGITS_OF_A_PHONE, name_words
from truing.data.sensitive.normalizing import folded
from truing.forgetting.identifiers import Identifiers
from truing.forgetting.selection import Wanted, comparable, flattened, is_among
from truing.forgetting.telling import FUNCTION_WORDS
from truing.models.words import words

_PERSON = re.compile(
    r"name|mail|phone|mobile|address|street|birth|account|iban|card|passport|ssn|login|handle|user|customer|client"
    r"|patient|member|person|employee|student|(?:^|[_.])(?:ip|tel|dob)$"
)
_ID = re.compile(r"(?:^|[_.])(?:id|index)$")
_EMAIL = r"[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64})+"
_LONG_NUMBER = r"(?<![\w.,-])(?!\d{4}-\d\d-\d\d\b)\+?\d(?:[ ()./-]{0,2}\d){6,20}(?!\w)"
_CODE = r"\b(?=[A-Z-]{0,30}\d)(?=[\d-]{0,30}[A-Z])[A-Z\d][A-Z\d-]{4,32}[A-Z\d]\b"
_ROADS = "Road|Rd|Street|St|Avenue|Ave|Lane|Drive|Way|Close|Court|Place|Square|Terrace|Boulevard|Crescent|Gardens"
_PROPER = r"[A-ZÀ-Þ][^\W\d_]{1,30}"
_STREET = (
    rf"\b\d{{1,5}}[a-zA-Z]? (?:{_PROPER} ){{1,3}}(?:{_ROADS})\b"
    rf"|\b(?:{_PROPER}(?:straße|strasse|str\.|weg|gasse|allee|platz|straat|gatan|vej)"
    rf"|(?:Calle|Avenida|Rua|Via|Rue)(?: (?:de|del|la|do|da|du)){{0,2}}(?: {_PROPER}){{1,3}},?) \d{{1,4}}[a-z]?\b"
)
_PATTERNS = re.compile(f"{_EMAIL}|{_LONG_NUMBER}|{_CODE}|{_STREET}")
_WORD_PAIR = re.compile(r"(?=\b([^\W\d_]{2,30}(?:-[^\W\d_]{2,30})?) ([^\W\d_]{2,30}(?:-[^\W\d_]{2,30})?)\b)")
_NO_NAMES = FUNCTION_WORDS.union(
    words("dear hello hi thanks thank good kind best please mr mrs ms miss dr herr frau sr sra ask call tell")
)
_WORDS_AND_SURNAMES = set(
    words(
        f"{_ROADS} baker bank banks bell bird black brown bush cook cross field gold gray green grey hall hill hope "
        "king lake little long love march moon page park power price rich rose sharp short small snow stone strong "
        "west white winter wood young"
    )
)
_SHORTEST = 4
# Other rows that may hold a value before it counts as everyone's: in a small file, and in a large one.
_FEW, _STRAY_MENTIONS = 3, 10


def identifiers_of(
    own: Sequence[Record], others: Sequence[Record], given: Iterable[str], wanted: Wanted
) -> tuple[Identifiers, int]:
    """What the person's columns hold, and the addresses, numbers, codes and names that their text holds.

    Also returns how many candidates were taken to be someone else's, or everyone's.
    """
    theirs = {(column, comparable(value)) for record in others for column, value in _personal_cells(record)}
    cells = _own_cells(own, wanted)
    in_cells = {value for _, value in cells}
    sure = {value for column, value in cells if (column, comparable(value)) not in theirs}
    texts, other_texts = ([text_of(record) for record in records] for records in (own, others))
    names = _names(texts)
    written = {found for text in texts for found in _PATTERNS.findall(text)} | names
    others_values = {value for _, value in theirs}
    doubtful = {value for value in written - in_cells if comparable(value) not in others_values}
    doubtful |= set(filter(_is_short_number, sure))
    candidates = {value for value in in_cells | written if _width(value) >= _SHORTEST}
    most = max(_FEW, min(max(_STRAY_MENTIONS, 2 * len(own)), len(others) // 2))
    found = candidates & ((sure | doubtful) - _common(sorted(doubtful), other_texts, most))
    named = [clean(value, "--identifiers") for value in given]
    names |= {value for column, value in cells if "name" in column}
    short_forms = _short_forms([*(found & names), *named], other_texts, others_values)
    return Identifiers([*found, *named], short_forms), len(candidates - found)


def text_of(record: Record) -> str:
    """Every text and number in the row, in whatever column or role, but for ids such as that of the row itself."""
    cells = {name: value for name, value in record.cells.items() if not _ID.search(name) or _PERSON.search(name)}
    return clean("\n".join(_texts(cells)), record.place)


def all_text_of(record: Record) -> str:
    """With the keys of its objects, and with every id but a short number, which may be the row's own."""
    ids = (str(value) for name, value in flattened(record.cells) if _ID.search(name))
    rest = [*_keys(list(record.cells.values())), *(value for value in ids if not _is_short_number(value))]
    return "\n".join([text_of(record), clean("\n".join(rest), record.place)])


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
    elif isinstance(value, str | int | float):
        yield str(value)


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from map(str, value)
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _keys(part)


def _own_cells(own: Sequence[Record], wanted: Wanted) -> set[tuple[str, str]]:
    """A row that they share holds another person's id too. A short number that changes counts the rows."""
    cells = {cell for record in own for cell in _personal_cells(record)}
    values_in = Counter(column for column, _ in {(column, comparable(value)) for column, value in cells})
    counting = {(column, value) for column, value in cells if _is_short_number(value) and values_in[column] > 1}
    return {cell for cell in cells if is_among(cell[1], cell[0], wanted)} | {
        cell for cell in cells - counting if cell[0] not in wanted
    }


def _common(values: Sequence[str], texts: Sequence[str], most: int) -> set[str]:
    """Those that more than `most` of the texts hold."""
    matcher = Matcher(values, personal=True)
    rows = Counter(index for text in texts for index in {match.index for match in matcher.matches(text)})
    return {values[index] for index, times in rows.items() if times > most}


def _short_forms(names: Sequence[str], other_texts: Sequence[str], others_values: set[str]) -> Iterator[str]:
    """A surname names the person too, unless the file shows it to be a word, or another person's as well."""
    for name in names:
        if not (parts := name_words(name)):
            continue
        first, surname = parts[0], parts[-1]
        key, matcher = folded(surname), Matcher([name], personal=True)
        rest = "\n".join(matcher.masked(text, lambda _: "|") for text in other_texts if key in folded(text))
        before = {folded(pair[0]) for pair in _WORD_PAIR.findall(rest) if folded(pair[1]) == key and pair[0].istitle()}
        is_shared = before - _NO_NAMES or any(key in value.split() for value in others_values - {comparable(name)})
        is_a_word = key in _WORDS_AND_SURNAMES or re.search(rf"(?<![\w@.]){re.escape(surname.lower())}(?![\w@])", rest)
        if not any(other[0] == folded(first)[0] for other in before - _NO_NAMES):
            yield f"{first[0]}. {surname}"
        if len(surname) >= _SHORTEST and not is_shared and not is_a_word:
            yield surname


def _is_short_number(value: str) -> bool:
    return value.isdigit() and len(value) < FEWEST_DIGITS_OF_A_PHONE


def _width(value: str) -> int:
    """A whole Chinese name may be two characters."""
    return sum(2 if unicodedata.east_asian_width(character) == "W" else 1 for character in value)


def _personal_cells(record: Record) -> Iterator[tuple[str, str]]:
    parts: dict[str, str] = {}
    for name, cell in flattened(record.cells):
        value = clean(str(cell), record.place).strip()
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
            if all(word[0].isupper() and word.casefold() not in _NO_NAMES for word in pair):
                rows[" ".join(pair)].add(index)
    return {name for name, found in rows.items() if 2 * len(found) >= len(texts)}
