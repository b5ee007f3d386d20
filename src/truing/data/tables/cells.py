"""Cells as text: one spelling for what looks the same, the words for a missing value, and formula openers."""

import datetime
import math
import numbers
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

BOOLEANS = {"true": "True", "false": "False"}
_FORMULA = r"'*(?:[=@\t\r]|[-+].)"
_ERRORS = ["#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv"]
_ABSENT = ["", "na", "n/a", "nan", "nat", "null", "<na>", "\\n", *_ERRORS]
# Among words these are answers of their own. Among numbers and dates they stand for a gap.
_ABSENT_AMONG_NUMBERS = [*_ABSENT, "none", "missing", "unknown", "n.a.", "?", ".", "..", "-", "--", "\u2013", "\u2014"]


def is_number(cell: Any) -> bool:
    return isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool)


def cell_text(cell: Any) -> str:
    """The same text for the same value, whichever type a column gave it: 3 and 3.0 are both `3`."""
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    if isinstance(cell, datetime.date):
        return str(cell).removesuffix(" 00:00:00")
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def as_text(cells: pd.Series) -> pd.Series:
    """Trimmed text with composed accents, and "" for a missing cell."""
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = pd.Series([cell_text(cell) for cell in cells.array], index=cells.index, dtype="str")
    text = cells.astype("str").fillna("").str.strip()
    is_ascii = text.str.isascii()
    return text if is_ascii.all() else text.where(is_ascii, text[~is_ascii].str.normalize("NFC"))


def as_numbers(cells: pd.Series) -> pd.Series:
    """Dates count in days since 1970."""
    if cells.dtype.kind == "M":
        return (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return pd.to_numeric(cells, errors="coerce").astype(float)


def is_gap(text: pd.Series) -> pd.Series:
    """Which cells of a column of numbers or dates stand for a missing value."""
    return text.str.lower().isin(_ABSENT_AMONG_NUMBERS)


def as_words(text: pd.Series) -> pd.Series:
    lowered = text.str.lower()
    is_absent = lowered.isin(_ABSENT)
    if text[~is_absent].str.fullmatch("[A-Z]{2}").all() and not is_absent.all():
        is_absent &= text != "NA"  # Among such codes it is Namibia, or North America.
    if lowered[~is_absent].isin(list(BOOLEANS)).all():
        text = lowered.replace(BOOLEANS)
    return text.mask(is_absent)


def guarded(text: pd.Series) -> pd.Series:
    """With an apostrophe before whatever a spreadsheet would run as a formula."""
    return text.mask(text.str.match(f"(?s){_FORMULA}"), "'" + text)


def unguarded(text: pd.Series) -> pd.Series:
    return text.mask(text.str.match(f"(?s)'{_FORMULA}"), text.str.slice(1))
