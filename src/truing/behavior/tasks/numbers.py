"""Reading numbers in a reply, however their digits are grouped."""

import re
from fractions import Fraction

from truing.models.grading.languages import likely_languages

_DIGITS = r"(?:\d{1,3}(?:[ '\u00a0\u202f]\d{3}\b)+|\d+)(?:[.,]\d+)*(?:/[1-9]\d*)?|(?<![\w.)])\.\d+"
NUMBER = re.compile(rf"(?:(?<![\w)])[-\u2212][$\u20ac\u00a3]?)?(?:{_DIGITS})")
_ALONE = re.compile(rf"[$\u20ac\u00a3]?\s*{NUMBER.pattern}\s*[%$\u20ac\u00a3]?")
_FINAL = re.compile(
    r"(?:####(?=\W{0,3}\d)|\\boxed\{|\banswer(?: is\b|:))(?:[-+*/x\d$., ()\u00d7]{1,60}=)*", re.IGNORECASE
)
_LATEX = {r"\{,\}": ",", r"\\[,!]": "", r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2"}
_GROUPED = r"[1-9]\d{{0,2}}(?:\{0}\d{{2,3}})*\{0}\d{{3}}(?:\{1}\d+)?"
_DECIMAL_COMMA = {
    "de",
    "es",
    "fr",
    "it",
    "pt",
    "nl",
    "sv",
    "da",
    "no",
    "fi",
    "pl",
    "cs",
    "ro",
    "hu",
    "tr",
    "id",
    "vi",
    "ru",
    "uk",
}
_MAX_DIGITS = 100


def is_number(text: str) -> bool:
    """A leading zero or several points make it a code, such as a postcode or a version."""
    is_alone = bool(_ALONE.fullmatch(text.strip())) and not re.match(r"[^\w.]*0\d", text)
    return is_alone and bool(final_number(text))


def has_decimal_comma(text: str, request: str) -> bool:
    """A bare number is in the request's language."""
    likely = likely_languages(text) or likely_languages(request)
    return bool(likely) and _DECIMAL_COMMA.issuperset(likely)


def value_of(written: str, *, decimal_comma: bool = False) -> Fraction | None:
    """The convention decides only where both would do, as for 1,250. None for a date or a version."""
    above, _, below = written[:_MAX_DIGITS].partition("/")
    sign, digits = -1 if written[0] in "-\u2212" else 1, re.sub(r"[^\d.,]", "", above)
    for group, point in (".,", ",.") if decimal_comma else (",.", ".,"):
        if re.fullmatch(_GROUPED.format(group, point), digits) or re.fullmatch(rf"\d*\{point}?\d+", digits):
            return sign * Fraction(digits.replace(group, "").replace(point, ".")) / int(below or 1)
    return None


def final_number(text: str) -> str | None:
    """The first after the last mark of a final answer, as GSM8K's `####`; and without a mark, the last."""
    for pattern, plain in _LATEX.items():
        text = re.sub(pattern, plain, text)
    marks = [*_FINAL.finditer(text)]
    marked = NUMBER.findall(text, marks[-1].end())[:1] if marks else []
    return next((found for found in reversed(marked or NUMBER.findall(text)) if value_of(found) is not None), None)
