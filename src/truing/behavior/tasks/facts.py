"""Whether a reply gives the facts of a free-text reference, in whatever words: its numbers, codes and names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from truing.behavior.tasks.numbers import NUMBER, has_decimal_comma, value_of
from truing.core.wording import some
from truing.data.sensitive import Matcher
from truing.data.sensitive.normalizing import folded
from truing.models.grading.languages import likely_languages
from truing.models.text.words import chosen_letter, common_words, stem, words

_DATE = r"\d{4}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{2,4}"
_CODE = re.compile(
    rf"[\w.+-]+@[\w-]+(?:\.[\w-]+)+|https?://[^\s<>\"]*[^\s<>\".,;:!?)]|\b(?:{_DATE})\b"
    r"|(?<![\w-])(?=[\w-]*\d)[A-Z][A-Z\d-]*[A-Z\d]\b(?!-\d)",
    re.ASCII,
)
_OPENING = re.compile(r"[^\W\d_][\w'-]*")
_ASKS_FOR_A_NAME = re.compile(r"\b(?:who|whose|which|where|wer|quién|qui)\b", re.IGNORECASE)
_NAME = re.compile(r"(?<=[\w,] )(?!I\b)[^\W\d_][\w'-]*")
# One and its translations are left out where they are articles or pronouns too.
_NUMERALS = {
    "en": "zero - two three four five six seven eight nine ten eleven twelve",
    "de": "- eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "es": "cero - dos tres cuatro cinco seis siete ocho nueve diez - doce",
    "fr": "zéro - deux trois quatre cinq six - huit neuf dix onze douze",
}
_TENS = dict(zip("twenty thirty forty fifty sixty seventy eighty ninety".split(), range(20, 100, 10), strict=True))  # noqa: SIM905
_VALUES = {word: at for listed in _NUMERALS.values() for at, word in enumerate(listed.split()) if word != "-"} | _TENS
_SPELT = re.compile(rf"\b(?:({'|'.join(_TENS)})[- ](?=\w))?({'|'.join([*_VALUES, 'one'])})\b", re.IGNORECASE)
_MEASURES = {"mg": "milligrams?", "g": "grams?", "kg": "kilo(?:gram)?s?", "ml": "millilit[er]+s?", "l": "lit[er]{2}s?"}
_MEASURES |= {"mm": "millimet[er]+s?", "cm": "centimet[er]+s?", "m": "met[er]{2}s?", "km": "kilomet[er]+s?"}
_MEASURES |= {"am": r"a\.m", "pm": r"p\.m", "mb": "megabytes?", "gb": "gigabytes?", "s": "seconds?"}
_UNITS = {
    "minute": r"minut\w*|mins?",
    "hour": r"hours?|stunden?|horas?|heures?",
    "day": r"days?|(?:werk|arbeits)?tage?n?|días?|jours?",
    "week": r"weeks?|wochen?|semanas?|semaines?",
    "month": r"months?|monate?n?|mes(?:es)?|mois",
    "year": r"years?|jahre?n?|años?|ans",
    "euro": r"euros?|eur",
    "dollar": r"dollars?|usd|dólar(?:es)?",
    "pound": r"pounds?|gbp",
    "percent": r"percent|prozent",
    **{name: f"{name}|{spelt}" for name, spelt in _MEASURES.items()},
}
_SIGNS = {"\u20ac": "euro", "$": "dollar", "\u00a3": "pound", "%": "percent"}
_SIGNS |= {"天": "day", "日": "day", "周": "week", "月": "month", "年": "year"}
_UNIT = re.compile(
    rf"(?:[\s-]+(?:\w+ )??)?(?:{'|'.join(f'(?P<{name}>{one})' for name, one in _UNITS.items())})\b", re.I
)
_YES_OR_NO = re.compile(r"\W*(?:(?P<yes>yes|ja|sí|oui)|(?P<no>no|nein|non))\s*(?:[,.!;:\u2014]|$)", re.IGNORECASE)
_NEGATION = re.compile(
    r"(?:\b(?:not|no|never|cannot|unable|out of|nicht|kein\w*|pas)|n['\u2019]t)\b(?! (?:problem|worr|hesitate|only))",
    re.IGNORECASE,
)
_FEW_WORDS = 3


@dataclass(frozen=True)
class _Amount:
    written: str
    value: Fraction
    unit: str | None

    def is_given_by(self, other: "_Amount") -> bool:
        return self.value == other.value and (None in (self.unit, other.unit) or self.unit == other.unit)


def find_fault(reference: str, reply: str, request: str) -> str | None:
    """What the request says itself need not be said again, unless the reference has no other fact."""
    if letter := re.fullmatch(r"\(?([A-J])[).]?", reference):
        return None if chosen_letter(reply) == letter[1] else f"it does not choose {letter[1]}"
    opening, other = _YES_OR_NO.match(reference), _YES_OR_NO.match(reply)
    if opening and other and opening.lastgroup != other.lastgroup:
        return f"it says {other.lastgroup}, where {opening.lastgroup} is right"
    every, new, missing = (_lacking(reference, text, request) for text in ("", request, reply))
    missing = [fact for fact in missing if fact in (new or every * (not opening))]
    if not (missing or new or (opening and other)):
        missing = _lacking_words(reference, reply, request)
    if missing:
        return f"it lacks {some(missing, 3)}"
    is_negated = [bool(_NEGATION.search(text)) for text in (reference, reply)]
    is_as_short = len(words(reply)) <= 2 * len(words(reference)) + _FEW_WORDS  # A long one may deny something else.
    is_opposite = is_negated[0] != is_negated[1] and (is_negated[0] or is_as_short)
    return "only one of it and the reference has a negation" if is_opposite else None


def _lacking(reference: str, text: str, request: str) -> list[str]:
    codes, plain = _CODE.findall(reference), _CODE.sub(" ", reference)
    amounts, said = [*_amounts(text, request, with_one=True)], set(words(folded(text)))
    missing = [code for code in codes if not _has_code(code, text)]
    missing += [one.written for one in _amounts(plain, request) if not any(map(one.is_given_by, amounts))]
    missing += [name for name in _names(plain, request) if not set(words(folded(name))) - {"s"} <= said]
    return [*dict.fromkeys(missing)]


def _has_code(code: str, text: str) -> bool:
    if re.fullmatch(_DATE, code) and Matcher([code], personal=True).is_in(text):  # It may be spelt out.
        return True
    parts = map(re.escape, code.split("-"))
    return bool(re.search(rf"(?<![A-Za-z\d]){'[- ]?'.join(parts)}(?![A-Za-z\d])", text, re.IGNORECASE))


def _amounts(text: str, request: str, *, with_one: bool = False) -> Iterator[_Amount]:
    def amount(found: re.Match[str], value: Fraction) -> _Amount:
        unit = _UNIT.match(text, found.end())
        beside = text[max(0, found.start() - 1) : found.start()] + text[found.end() : found.end() + 2].strip()[:1]
        name = unit.lastgroup if unit else next((_SIGNS[sign] for sign in beside if sign in _SIGNS), None)
        return _Amount(text[found.start() : (unit or found).end()], value, name)

    decimal_comma = has_decimal_comma(text, request)
    for found in NUMBER.finditer(text):
        value = value_of(found[0], decimal_comma=decimal_comma)
        # A version is no number, and yet has to be the same.
        yield amount(found, Fraction(re.sub(r"\D", "", found[0])[:100]) if value is None else value)
    for found in _SPELT.finditer(text):
        tens, last = _TENS.get((found[1] or "").lower(), 0), found[2].lower()
        if tens or with_one or last != "one" or _UNIT.match(text, found.end()):
            yield amount(found, Fraction(tens + _VALUES.get(last, 1)))


def _names(text: str, request: str) -> list[str]:
    """Capitalized words inside a sentence. German capitalizes every noun, so there a name has two words or more."""
    found = [one for one in _NAME.finditer(text) if one[0][0].isupper() and not one[0].startswith("I'")]
    if found and likely_languages(text) == ("de",):
        starts, ends = {one.start() - 1 for one in found}, {one.end() + 1 for one in found}
        found = [one for one in found if one.end() in starts or one.start() in ends]
    elif (first := _OPENING.match(text)) and first[0][0].isupper() and _ASKS_FOR_A_NAME.search(request):
        is_word = first[0].lower().partition("'")[0] in ENGLISH_STOP_WORDS | common_words()
        found += [first] * (not is_word and likely_languages(text) in ((), ("en",)))
    return [one[0] for one in found if not _UNIT.fullmatch(f" {one[0]}")]


def _lacking_words(reference: str, reply: str, request: str) -> list[str]:
    """A reference without facts of its own must not let any reply pass."""
    every = {stem(word): word for word in words(reference)}
    content = {root: word for root, word in every.items() if word not in ENGLISH_STOP_WORDS and len(word) > 1}
    asked, said = set(map(stem, words(request))), set(map(stem, words(reply)))
    wanted = {root: word for root, word in content.items() if root not in asked} or content or every
    if not wanted:
        return [reference] * (reference not in reply)
    missing = [word for root, word in wanted.items() if root not in said]
    return missing if len(missing) > (0 if len(every) <= _FEW_WORDS else len(wanted) / 2) else []
