"""What one cell's text holds: a column name, a number, a date or a missing value. Imports no pandas."""

import datetime
import math
import re
import unicodedata
from typing import Any

POINT, COMMA = ".", ","
OTHER_MARK = {POINT: COMMA, COMMA: POINT}

_ERRORS = ["#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv"]
MISSING = ["", "na", "n/a", "nan", "nat", "null", "<na>", "\\n", *_ERRORS]
# Among words these are values of their own.
MISSING_NUMBER = [*MISSING, "none", "missing", "unknown", "n.a.", "?", ".", "..", "-", "--", "\u2013", "\u2014"]

_TIME = r"(?:,?[ T][0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[-+][0-9:]{2,5}))?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_YEAR_FIRST = r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
YEAR_LAST = r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}"
_IN_WORDS = rf"[0-9]{{1,2}}[- ]{_MONTH}[- ][0-9]{{4}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}}"
DATE = f"(?:{_YEAR_FIRST}|{YEAR_LAST}|{_IN_WORDS}){_TIME}"

BARE_NUMBER = r"-?[0-9.,]+(?:[eE][-+]?[0-9]+)?"
_SIGNS = "[$€£¥₹%]"
NUMBER_CLEANUP = (
    ("[\u2212\u2013]", "-"),
    (rf"^([-(]?) ?{_SIGNS} ?", r"\1"),
    (rf" ?{_SIGNS}([-)]?)$", r"\1"),
    (r"^\((.+)\)$", r"-\1"),
    (r"^(.+)-$", r"-\1"),
    (r"^\+", ""),
    ("\u2019", "'"),
)


def _number_pattern(mark: str) -> str:
    """Digits may be grouped in threes or, as in India, in twos before the last three."""
    group = f"[{OTHER_MARK[mark]} ']"
    grouped = f"[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}}"
    return rf"-?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


NUMBER = {mark: _number_pattern(mark) for mark in OTHER_MARK}


def column_key(name: object) -> str:
    """`Correct Answer`, `correctAnswer` and `correct-answer` all become `correct_answer`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.sub(r"[\s_-]+", "_", spaced.strip()).lower()


def value_text(value: Any) -> str:
    """A value as text, whichever type its column gave it: 3 and 3.0 are both `3`."""
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.date) else str(value)


def parse_number(text: str, mark: str = POINT) -> float | None:
    """The number in one cell, read with the decimal `mark` if that fits. `tables.numbers` does whole columns."""
    if not re.fullmatch(BARE_NUMBER, text):
        text = unicodedata.normalize("NFKC", text)
        for pattern, replacement in NUMBER_CLEANUP:
            text = re.sub(pattern, replacement, text)
    for decimal in (mark, OTHER_MARK[mark]):
        if re.fullmatch(NUMBER[decimal], text):
            return float(re.sub(f"[{OTHER_MARK[decimal]} ']", "", text).replace(COMMA, POINT))
    return None
