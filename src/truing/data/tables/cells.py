"""Converting a column's cells to text or numbers, finding missing values, and escaping spreadsheet formulas."""

import numbers
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from truing.data.cells import MISSING, MISSING_NUMBER, value_text

BOOLEANS = {"true": "True", "false": "False"}
_FORMULA = r"'*(?:[=@\t\r]|[-+].)"


def is_number(cell: Any) -> bool:
    return isinstance(cell, numbers.Real | Decimal) and not isinstance(cell, bool)


def cell_text(cell: Any) -> str:
    """`value_text` for any cell of a DataFrame."""
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    if isinstance(cell, np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0")
    text = cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else value_text(cell)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def as_text(cells: pd.Series) -> pd.Series:
    """Trimmed text with composed accents, and "" for a missing cell."""
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = pd.Series([cell_text(cell) for cell in cells.array], index=cells.index, dtype="str")
    text = cells.astype("str").fillna("").str.strip()
    is_ascii = text.str.isascii()
    return text if is_ascii.all() else text.where(is_ascii, text[~is_ascii].str.normalize("NFC"))


def as_numbers(cells: pd.Series) -> pd.Series:
    """The cells as floats. Dates become days since 1970."""
    if cells.dtype.kind == "M":
        return (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return pd.to_numeric(cells, errors="coerce").astype(float)


def is_missing(text: pd.Series) -> pd.Series:
    """Which cells of a column of numbers or dates stand for a missing value."""
    return text.str.lower().isin(MISSING_NUMBER)


def as_strings(text: pd.Series) -> pd.Series:
    lowered = text.str.lower()
    is_absent = lowered.isin(MISSING)
    if text[~is_absent].str.fullmatch("[A-Z]{2}").all() and not is_absent.all():
        is_absent &= text != "NA"  # Among such codes it is Namibia, or North America.
    if lowered[~is_absent].isin(list(BOOLEANS)).all():
        text = lowered.replace(BOOLEANS)
    return text.mask(is_absent)


def escape_formulas(text: pd.Series) -> pd.Series:
    """Puts an apostrophe before whatever a spreadsheet would run as a formula (CSV injection)."""
    return text.mask(text.str.match(f"(?s){_FORMULA}"), "'" + text)


def unescape_formulas(text: pd.Series) -> pd.Series:
    return text.mask(text.str.match(f"(?s)'{_FORMULA}"), text.str.slice(1))
