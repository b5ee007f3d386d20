"""Inferring each column's type: numbers, dates or text."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from truing.core import progress
from truing.core.errors import InputError
from truing.data.cells import COMMA, DATE, POINT
from truing.data.grid import Grid
from truing.data.tables.cells import as_strings, as_text, is_missing, is_number, unescape_formulas
from truing.data.tables.dates import EITHER, as_dates, date_order, parse_dates
from truing.data.tables.numbers import NumberColumn, downcast, fits_a_float

_MAX_STRAY_WORDS = 0.05
_MAX_CLASS_NUMBERS = 20
_SAMPLE = 500


def infer_types(cells: pd.DataFrame, grid: Grid) -> pd.DataFrame:
    """Converts each column to its type. Records any interpretation in the grid's notes, and the decimal mark."""
    names = progress.track(list(cells), "Reading columns", logged=False)
    columns = [_Column(name, cells[name], grid) for name in names]
    # A column that cannot tell by itself goes by the others, if they agree.
    marks = {column.numerals.mark for column in columns if column.numerals} - {None}
    orders = {column.order for column in columns} - {None, EITHER}
    mark, order = (found.pop() if len(found) == 1 else None for found in (marks, orders))
    grid.dialect = replace(grid.dialect, decimal=mark or POINT)
    return pd.DataFrame({column.name: column.read(mark, order) for column in columns}).reset_index(drop=True)


class _Column:
    def __init__(self, name: str, cells: pd.Series, grid: Grid) -> None:
        self.name = name
        self.numerals: NumberColumn | None = None
        self.order: str | None = None
        self._grid = grid
        self._dates: pd.Series | None = None
        self._stored = _stored_values(cells)
        if self._stored is not None:
            return
        self._text = as_text(cells)
        # A workbook may hold true numbers among text, and those need no decimal mark.
        self._numbers = (cells[cells.map(is_number)] if cells.dtype == object else pd.Series()).dropna().astype(float)
        written = self._text[~is_missing(self._text)].drop(self._numbers.index, errors="ignore")
        sample = written[:: len(written) // _SAMPLE + 1]
        if len(self._numbers) or NumberColumn.of(sample).is_number.mean() >= 0.5:
            numerals = NumberColumn.of(written)
            self.numerals = None if numerals.are_codes else numerals
        elif len(written) and sample.str.fullmatch(DATE).all() and written.str.fullmatch(DATE).all():
            self._dates, self.order = written, date_order(written)

    def read(self, mark: str | None, order: str | None) -> pd.Series:
        values = self._stored
        if self.numerals:
            values = self._read_numbers(self.numerals, mark)
        elif self._dates is not None:
            values = self._read_dates(self._dates, order if self.order == EITHER else self.order)
        if values is None:
            words = as_strings(unescape_formulas(self._text) if self._grid.dialect.separator else self._text)
            return words if words.notna().any() else pd.Series(np.nan, index=words.index)
        if values.dtype.kind == "f" and (is_infinite := np.isinf(values)).any():
            self._note(f"is infinite at {self._grid.at(values.index[is_infinite])}, which counts as missing")
            values = values.mask(is_infinite)
        return downcast(values)

    def _read_numbers(self, numerals: NumberColumn, mark: str | None) -> pd.Series | None:
        values = numerals.values(numerals.mark or mark or self._usual_mark(numerals))
        if len(self._numbers):
            values = pd.concat([values, self._numbers])
        strays = numerals.text.index[~numerals.is_number]
        if len(strays):
            # Among a few whole numbers a word is one more class, as in 1, 2, 3 and "other".
            are_measurements = values.nunique() > _MAX_CLASS_NUMBERS or (values % 1 != 0).any()
            if not are_measurements or len(strays) > max(1, _MAX_STRAY_WORDS * len(values)):
                self._note(f"was read as text, since it has words among its numbers, at {self._grid.at(strays)}")
                return None
            self._note(f"has no number at {self._grid.at(strays)}, which counts as missing")
        return values.reindex(self._text.index) if len(values) == len(self._text) or fits_a_float(values) else None

    def _usual_mark(self, numerals: NumberColumn) -> str:
        """Where no cell of the file shows its decimal mark, only the separator is left to go by."""
        if numerals.ambiguous.empty:
            return POINT
        separator, example = self._grid.dialect.separator, numerals.ambiguous.iloc[0]
        if separator == COMMA and COMMA in example:
            self._note("has commas inside its numbers, which were read as marking thousands")
        elif separator == ";" or COMMA in example:
            whole = "".join(character for character in example if character not in ".,")
            raise InputError(
                f"{self._grid.name}, {self._grid.at(numerals.ambiguous.index[:1])}, column {self.name}: {example} is "
                f"either {whole} or a number with three decimals, and no other cell shows which. "
                f"Write it as {whole} throughout the column, or as {example}0 in this one cell."
            )
        return POINT

    def _read_dates(self, written: pd.Series, order: str | None) -> pd.Series | None:
        if self.order and not order:
            self._note("was read as text, since its dates do not show whether the day or the month comes first")
            return None
        dates = parse_dates(written, order)
        if dates.isna().any():
            self._note(f"was read as text, since it has no real date at {self._grid.at(dates.index[dates.isna()])}")
            return None
        return dates.reindex(self._text.index)

    def _note(self, text: str) -> None:
        self._grid.notes.append(f"The column {self.name} {text}.")


def _stored_values(cells: pd.Series) -> pd.Series | None:
    """A column that the file itself stores as numbers or as dates."""
    if isinstance(cells.dtype, pd.StringDtype):
        return None
    if cells.dtype.kind not in "fiuM":
        cells = cells.astype(object)
        cells = cells.mask(cells.map(lambda cell: isinstance(cell, str) and not cell).astype(bool), None)
    filled = cells.dropna()
    kind = infer_dtype(filled)
    if kind in ("datetime64", "datetime", "date"):
        return as_dates(cells)
    if kind == "integer" and filled.between(-(2**63), 2**63 - 1).all():
        whole = filled.astype("int64")
        return whole.reindex(cells.index) if len(filled) == len(cells) or fits_a_float(whole) else None
    if kind in ("floating", "mixed-integer-float", "decimal"):
        is_short = cells.dtype.kind == "f" and cells.dtype.itemsize <= 4
        return filled.astype("float32" if is_short else "float64").reindex(cells.index)
    return None
