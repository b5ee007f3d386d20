"""Reading numbers in a reply, however their digits are grouped."""

import re
from fractions import Fraction

NUMBER = re.compile(r"(?:(?<![\w)])[-\u2212][$\u20ac\u00a3]?)?(?:\d{1,3}(?:[ '\u00a0\u202f]\d{3}\b)+|\d+)(?:[.,]\d+)*")
_ALONE = re.compile(rf"[$\u20ac\u00a3]?\s*{NUMBER.pattern}\s*[%$\u20ac\u00a3]?")
_FINAL = re.compile(r"####|\\boxed\{|\banswer(?: is\b|:)", re.IGNORECASE)
_GROUPED = r"[1-9]\d{{0,2}}(?:\{0}\d{{2,3}})*\{0}\d{{3}}(?:\{1}\d+)?"
_MAX_DIGITS = 100


def is_number(text: str) -> bool:
    """A leading zero or several points make it a code, such as a postcode or a version."""
    is_alone = bool(_ALONE.fullmatch(text.strip())) and not re.match(r"\W*0\d", text)
    return is_alone and bool(final_number(text))


def readings(written: str) -> set[Fraction]:
    """1,250 may be a thousand and more, or one and a quarter, and 1.250 likewise."""
    sign, digits = -1 if written[0] in "-\u2212" else 1, re.sub(r"[^\d.,]", "", written)[:_MAX_DIGITS]
    found = set()
    for group, point in (",.", ".,"):
        if re.fullmatch(_GROUPED.format(group, point), digits) or re.fullmatch(rf"\d+(?:\{point}\d+)?", digits):
            found.add(sign * Fraction(digits.replace(group, "").replace(point, ".")))
    return found


def final_number(text: str) -> str | None:
    """The first after the last mark of a final answer, as GSM8K's `####`; and without a mark, the last."""
    marks = [*_FINAL.finditer(text)]
    marked = NUMBER.findall(text, marks[-1].end())[:1] if marks else []
    return next((found for found in reversed(marked or NUMBER.findall(text)) if readings(found)), None)
