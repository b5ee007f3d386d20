"""PII discovery: which values in a person's rows identify them, and which are someone else's or common."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from truing.data.files import clean
from truing.data.records import Record
from truing.data.sensitive import Matcher
from truing.data.sensitive.forms import MIN_PHONE_DIGITS
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.names import introduced_names, recurring_names, short_forms
from truing.unlearning.pii_columns import ID, is_personal, personal_cells
from truing.unlearning.selection import Wanted, comparable, flattened, is_among

_LATIN = "A-Za-z0-9_À-ɏ"  # Not \w, which would take in the Chinese around a value.
_EMAIL = rf"[{_LATIN}.+-]{{1,64}}@[{_LATIN}-]{{1,64}}(?:\.[{_LATIN}-]{{1,64}})+"
_HANDLE = rf"(?<![{_LATIN}.])@[A-Za-z][A-Za-z0-9_]{{3,30}}"
_IBAN = r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?\b"
_BRITISH = r"\b[A-Z]{2}(?: ?\d\d){3} ?[A-D]\b|\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b"  # National insurance; postcode.
_DAY, _MONTH = r"\d\d?[a-z]{0,2}", "[A-Z][a-z]{2,8}"
_DATE = rf"\d{{4}}-\d\d-\d\d|(?:\d\d?[./-]\d\d?[./-]|{_DAY} {_MONTH},? |{_MONTH} {_DAY}, )\d{{4}}"
_AMOUNT = r"\d{1,3}(?:[ .]\d{3})*[ .]000"
_LONG_NUMBER = rf"(?<![{_LATIN}.,/-])(?!(?:{_DATE}|{_AMOUNT})(?! ?\d))\+?\d(?:[ ()./-]{{0,2}}\d){{6,20}}(?![{_LATIN}])"
# A product's name, such as RTX-4090, has fewer digits than an order's number.
_CODE = r"\b(?=(?:[A-Z-]{0,30}\d){5}|(?=[A-Z]*\d)[A-Z\d]{8})(?=[\d-]{0,30}[A-Z])[A-Z\d][A-Z\d-]{4,32}[A-Z\d]\b"
_ROADS = "Road|Rd|Street|St|Avenue|Ave|Lane|Drive|Way|Close|Court|Place|Square|Terrace|Boulevard|Crescent|Gardens"
_PROPER = r"[A-ZÀ-Þ][^\W\d_]{1,30}"
_STREET = (
    rf"\b\d{{1,5}}[a-zA-Z]? (?:{_PROPER} ){{1,3}}(?:{_ROADS})\b"
    rf"|\b(?:{_PROPER}(?:straße|strasse|str\.|weg|gasse|allee|platz|straat|gatan|vej)"
    rf"|(?:Calle|Avenida|Rua|Via|Rue)(?: (?:de|del|la|do|da|du)){{0,2}}(?: {_PROPER}){{1,3}},?) \d{{1,4}}[a-z]?\b"
)
_PATTERNS = re.compile("|".join([_EMAIL, _HANDLE, _IBAN, _BRITISH, _LONG_NUMBER, _CODE, _STREET]))
_BIRTH = re.compile(rf"(?i:\b(?:born|birth\w*|dob|geboren|nac\w+))\b[^.\d\n]{{0,24}}?({_DATE})")
_CLAIMS = re.compile(r"\b(?:my|me|mein\w*|mi)\b[^.!?\n]{0,30}$|我的.{0,8}$", re.IGNORECASE)
_CONTACT = re.compile(r"(?:^|\.|^whole |(?:full|customer|user|client|patient)_)(?:name|e_?mail|phone|mobile)")
_MIN_WIDTH = 4
# Other rows that may hold a value before it counts as everyone's: in a small file, and in a large one.
_FEW, _STRAY_MENTIONS = 3, 10


def with_unlabelled_rows(records: Sequence[Record], is_theirs: Sequence[bool], wanted: Wanted) -> list[bool]:
    """A row without an id, as of a guest, is theirs too if it has their name, email or phone, and no other person's."""
    has_id = [wanted.keys() <= {column for column, value in flattened(row.cells) if value != ""} for row in records]
    if all(has_id):
        return list(is_theirs)
    cells = [{(column, comparable(value)) for column, value in personal_cells(record)} for record in records]
    own = set().union(*compress(cells, is_theirs))
    others = set().union(*compress(cells, (has and not chosen for has, chosen in zip(has_id, is_theirs, strict=True))))
    contacts, columns = {cell for cell in own - others if _CONTACT.search(cell[0])}, {column for column, _ in own}

    def is_like(found: set[tuple[str, str]]) -> bool:
        return bool(found & contacts) and not any(column in columns for column, _ in found - own)

    return [chosen or (not has and is_like(found)) for found, has, chosen in zip(cells, has_id, is_theirs, strict=True)]


def identifiers_of(
    own: Sequence[Record], others: Sequence[Record], given: Iterable[str], wanted: Wanted
) -> tuple[Identifiers, int]:
    """What the person's columns hold, and the addresses, numbers, codes and names that their text holds.

    Also returns how many candidates were taken to be someone else's, or everyone's.
    """
    theirs = {(column, comparable(value)) for record in others for column, value in personal_cells(record)}
    others_values = {value for _, value in theirs}
    cells = _own_cells(own, wanted)
    sure = {value for column, value in cells if (column, comparable(value)) not in theirs}
    texts, other_texts = ([text_of(record) for record in records] for records in (own, others))
    names = {value for column, value in cells if column.endswith("name") and " " in value and value in sure}
    things = {str(value) for record in own for column, value in flattened(record.cells) if not is_personal(column)}
    # A column's name that their text never uses may not be the one that they go by.
    known = Matcher(names, personal=True)
    is_used = sum(len(known.spans(text)) for text in texts) > len(own)
    names |= introduced_names(texts) | (set() if is_used else recurring_names(texts) - things)
    written, claimed = _written(texts)
    in_cells = {value for _, value in cells}
    doubtful = {value for value in (written | names) - in_cells if comparable(value) not in others_values}
    sure |= doubtful & claimed
    doubtful = (doubtful - sure) | set(filter(_is_short_number, sure))
    candidates = {value for value in in_cells | written | names if _width(value) >= _MIN_WIDTH}
    most = max(_FEW, min(max(_STRAY_MENTIONS, 2 * len(own)), len(others) // 2))
    found = candidates & ((sure | doubtful) - _common(sorted(doubtful), other_texts, most))
    named = [clean(value, "--identifiers") for value in given]
    parts = {name: list(short_forms(name, other_texts, others_values)) for name in (*(found & names), *named)}
    has_name = bool(found & (names | {value for column, value in cells if column.endswith("name")}))
    return Identifiers([*found, *named], parts, has_name=has_name or bool(named)), len(candidates - found)


def text_of(record: Record) -> str:
    """Every text and number in the row, in whatever column or role, but for ids such as that of the row itself."""
    cells = {name: value for name, value in record.cells.items() if not ID.search(name) or is_personal(name)}
    return clean("\n".join(_texts(cells)), record.place)


def all_text_of(record: Record) -> str:
    """With the keys of its objects, and with every id but a short number, which may be the row's own."""
    ids = (str(value) for name, value in flattened(record.cells) if ID.search(name))
    rest = [*_keys(list(record.cells.values())), *(value for value in ids if not _is_short_number(value))]
    return "\n".join([text_of(record), clean("\n".join(rest), record.place)])


def _written(texts: Sequence[str]) -> tuple[set[str], set[str]]:
    """The values that look like identifiers, and those of them that someone calls their own."""
    found = [
        (one[0], text[max(0, one.start() - 40) : one.start()]) for text in texts for one in _PATTERNS.finditer(text)
    ]
    births = {date for text in texts for date in _BIRTH.findall(text)}
    return {value for value, _ in found} | births, {value for value, before in found if _CLAIMS.search(before)}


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
    cells = {cell for record in own for cell in personal_cells(record)}
    values_in = Counter(column for column, _ in {(column, comparable(value)) for column, value in cells})
    counting = {(column, value) for column, value in cells if _is_short_number(value) and values_in[column] > 1}
    selecting = {(column, value) for column, value in cells if is_among(value, column, wanted)}
    return selecting | {(column, value) for column, value in cells - counting if column not in wanted}


def _common(values: Sequence[str], texts: Sequence[str], most: int) -> set[str]:
    """Those that more than `most` of the texts hold."""
    matcher = Matcher(values, personal=True)
    rows = Counter(index for text in texts for index in {match.index for match in matcher.matches(text)})
    return {values[index] for index, times in rows.items() if times > most}


def _is_short_number(value: str) -> bool:
    return value.isdigit() and len(value) < MIN_PHONE_DIGITS


def _width(value: str) -> int:
    """A whole Chinese name may be two characters."""
    return sum(2 if unicodedata.east_asian_width(character) == "W" else 1 for character in value)
