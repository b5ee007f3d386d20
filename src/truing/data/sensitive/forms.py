"""Variant spellings of a value, such as a name in another order or a phone number without its country code."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from itertools import pairwise, product

from truing.data.sensitive.normalizing import normalized

MIN_PHONE_DIGITS = 7
COUNTRY_CODE = r"(?:1|7|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|\d{3})"  # ITU-T E.164.

_DATE_FORMS = ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %B %Y", "%B %d %Y", "%d %b %Y", "%b %d %Y")
_STREETS = (("Road", "Rd"), ("Street", "St"), ("Avenue", "Ave"), ("Lane", "Ln"), ("Drive", "Dr"), ("straße", "str"))
_NAME_PART = r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*\.?"
_NAME = re.compile(rf"{_NAME_PART}(?:,? {_NAME_PART}){{1,4}}")
_TITLE = re.compile(r"^(?:mr|mrs|ms|miss|dr|prof|herr|frau|sra?|mme)\.? (?=\S+ )", re.IGNORECASE)
# With a code but no plus, as a spreadsheet leaves it. A longer number is a card's, and a shorter one national.
_DIGITS_WITH_A_CODE = range(11, 14)
_MIN_DIGITS_BESIDE_A_CODE = 9


@dataclass(frozen=True)
class Form:
    text: str
    key: str
    """Its letters and digits alone."""
    breaks: frozenset[int]
    """The pairs of neighbours in `key` that something stands between, each by its first position."""
    is_reordered: bool = False


def forms_of(value: str, *, is_personal: bool) -> list[Form]:
    """Only a value that `is_personal` may be a name without having capitals."""
    words = name_words(value if not is_personal else value.title())
    orders = [words[cut:] + words[:cut] for cut in range(len(words))]
    orders += [[words[0], words[-1]], [words[-1], words[0]]] if len(words) > 2 and len(words[0]) > 2 else []
    spellings = {" ".join(order): True for order in orders} | dict.fromkeys(_spellings(value), False)
    found: dict[str, Form] = {}
    for spelling, is_reordered in reversed(spellings.items()):
        for one in normalized(spelling) if spelling else ():
            breaks = frozenset(at for at, (left, right) in enumerate(pairwise(one.positions)) if right > left + 1)
            found.setdefault(one.key or one.text, Form(one.text, one.key, breaks, is_reordered))
    return [form for form in found.values() if form.text.strip()]


def _spellings(value: str) -> list[str]:
    if dates := _dates(value.strip()):
        return [*dates, value]
    found = [national_number(value)]
    if amount := re.fullmatch(r"(\D*[\d,' ]+)\.(\d*?)0+(\D*)", value):  # Without its trailing zeros.
        whole, decimals, unit = amount.groups()
        found += [f"{whole}{'.' * bool(decimals)}{decimals}{unit}"] if len(whole + decimals) > 2 else []
    for long, short in _STREETS if re.search(r"\d", value) else ():
        found += [re.sub(rf"{long}\b", short, value), re.sub(rf"{short}\b\.?", long, value)]
    return [*found, value]


def _dates(value: str) -> list[str]:
    """The usual ways to write the day that this is. 03/04/2027 may be either of two."""
    days, plain = set(), re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|,", "", value)
    for form in _DATE_FORMS if re.search(r"(?<!\d)(?:19|20)\d\d(?!\d)", value) else ():
        with suppress(ValueError):
            days.add(datetime.strptime(plain, form).date())
    return [spelling for day in sorted(days) for spelling in _written(day)]


def _written(day: date) -> Iterator[str]:
    ordinal = f"{day.day}{'th' if day.day in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(day.day % 10, 'th')}"
    yield from (f"{day:%Y-%m-%d}", f"{day:%d/%m/%Y}", f"{day:%m/%d/%Y}")
    yield from (f"{day.day}/{day.month}/{day.year}", f"{day.month}/{day.day}/{day.year}")
    for month, number in product((f"{day:%B}", f"{day:%b}"), (str(day.day), ordinal, f"{ordinal} of")):
        yield from (f"{number} {month} {day.year}", f"{month} {number}, {day.year}")


def name_words(value: str) -> list[str]:
    """The words of what looks like a name, with the surname last. Empty for anything else."""
    text = _TITLE.sub("", " ".join(value.split()))
    if not _NAME.fullmatch(text):
        return []
    surname, _, given = text.partition(", ")
    words = f"{given} {surname}".replace(",", "").split()
    return [] if words[0][0].islower() or words[-1][0].islower() else words


def national_number(value: str) -> str:
    """What all ways to write this phone number share: no country code, and no leading zero. Empty if it is none."""
    if not re.fullmatch(r"[\d\s()+./\u2010-\u2015-]+", value):
        return ""
    digits = re.sub(r"\D", "", value)
    has_code = bool(re.match(r"\W*(?:\+|00[1-9])", value))
    rest = digits.lstrip("0")
    if has_code or (rest == digits and len(digits) in _DIGITS_WITH_A_CODE):
        # Russia's national numbers open with an 8 in place of the 0.
        code = COUNTRY_CODE if has_code or len(digits) > _DIGITS_WITH_A_CODE[0] else f"(?:8|{COUNTRY_CODE})"
        rest = re.sub(f"^{code}0?", "", rest)
        if not has_code and len(rest.strip("0")) < _MIN_DIGITS_BESIDE_A_CODE - 2:
            return digits
    return rest if len(rest) >= MIN_PHONE_DIGITS else ""
