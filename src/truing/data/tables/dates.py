"""Dates as people write them, and whether the day or the month comes first."""

import re

import pandas as pd

from truing.data.cells import YEAR_LAST

DAY_FIRST, MONTH_FIRST, EITHER = "day first", "month first", "either"


def date_order(text: pd.Series) -> str | None:
    """What dates such as 31/01/2024 show of their order. None where there are none."""
    open_to_doubt = text[text.str.match(YEAR_LAST)]
    if open_to_doubt.empty:
        return None
    first, second = (open_to_doubt.str.extract(r"([0-9]+)\D([0-9]+)")[part].astype(int).max() for part in (0, 1))
    if (first > 12) != (second > 12):
        return DAY_FIRST if first > 12 else MONTH_FIRST
    # Nobody writes the month first between points.
    return DAY_FIRST if second <= 12 and re.match(r"[0-9]+\.", open_to_doubt.iloc[0]) else EITHER


def parse_dates(text: pd.Series, order: str | None) -> pd.Series:
    """Missing where a cell is no real date. Times with a zone become UTC."""
    swapped = r"\3-\2-\1" if order == DAY_FIRST else r"\3-\1-\2"
    text = text.str.replace(r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]{4})", swapped, regex=True)
    dates = as_dates(pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True))
    if dates.isna().any():
        dates = dates.fillna(as_dates(pd.to_datetime(text[dates.isna()], format="mixed", errors="coerce", utc=True)))
    return dates


def as_dates(values: pd.Series) -> pd.Series:
    return pd.to_datetime(values, utc=True).dt.tz_localize(None).astype("datetime64[us]")
