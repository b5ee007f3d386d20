"""What a released column may hold, and how its values become the cells of a histogram and back."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from truing.data.tables.cells import as_numbers, as_text

_MAX_CELLS = 64


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]
    missing: bool = False
    are_numbers: bool = False

    @property
    def size(self) -> int:
        """The number of cells. One more, numbered `size`, counts whatever is missing or not listed."""
        return len(self.names)

    def encode(self, values: pd.Series) -> np.ndarray:
        cells = pd.Index(self.names).get_indexer(as_text(values))
        return np.where(cells < 0, self.size, cells)

    def decode(self, cells: np.ndarray, rng: np.random.Generator) -> pd.Series:
        values = pd.Series(self.names, dtype="str").reindex(cells).reset_index(drop=True)
        if not self.are_numbers:
            return values
        are_whole = all(name.removeprefix("-").isdigit() for name in self.names)
        return values.astype(float).astype("Int64" if are_whole else float)

    def is_outside(self, values: pd.Series) -> np.ndarray:
        return (self.encode(values) == self.size) & values.notna().to_numpy()


@dataclass(frozen=True)
class Range:
    """The multiples of 10 ** -decimals from `first` to `last` times it. Dates count in days."""

    first: int
    last: int
    decimals: int
    missing: bool = False
    are_dates: bool = False

    @property
    def size(self) -> int:
        return min(self.last - self.first + 1, _MAX_CELLS)

    def encode(self, values: pd.Series) -> np.ndarray:
        steps = self._steps(values)
        cells = np.searchsorted(self._edges, np.clip(steps, self.first, self.last), side="right") - 1
        return np.where(np.isnan(steps), self.size, cells)

    def decode(self, cells: np.ndarray, rng: np.random.Generator) -> pd.Series:
        """Samples a value uniformly within each cell."""
        edges, filled = self._edges, np.minimum(cells, self.size - 1)
        steps = pd.Series(rng.integers(edges[filled], edges[filled + 1]), dtype="Int64").mask(cells == self.size)
        if self.are_dates:
            return pd.to_datetime(steps, unit="D")
        return steps.astype(float) / 10**self.decimals if self.decimals else steps

    def is_outside(self, values: pd.Series) -> np.ndarray:
        steps = self._steps(values)
        return (steps < self.first) | (steps > self.last)

    @property
    def starts(self) -> np.ndarray:
        """Where each cell begins, for a plot. Dates are in years."""
        return 1970 + self._edges[:-1] / 365.25 if self.are_dates else self._edges[:-1] / 10**self.decimals

    @property
    def _edges(self) -> np.ndarray:
        length = self.last - self.first + 1
        return np.array([self.first + cell * length // self.size for cell in range(self.size + 1)])

    def _steps(self, values: pd.Series) -> np.ndarray:
        numbers = as_numbers(values).to_numpy()
        return np.floor(numbers) if self.are_dates else np.round(numbers * 10**self.decimals)


Domain = Categories | Range
