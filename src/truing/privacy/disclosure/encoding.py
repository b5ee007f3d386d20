"""Rows of numbers, dates, categories and gaps as matrices in which all of these compare in one way."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Matrix = NDArray[np.float32]
Keys = NDArray[np.uint64]

GAP = -9.0
"""Values lie within about 0 and 1, and categories are whole numbers, so a gap is far from all but a gap."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Rows:
    """Each matrix has one line for each column. A difference of 1 or more means that two cells share nothing."""

    ranks: Matrix
    """A number's quantile among the real people, or a category's code."""
    scaled: Matrix
    """A number as a share of the real range, or a category's code."""
    shares: Matrix
    """The share of the real people who have this very value."""

    def __len__(self) -> int:
        return self.ranks.shape[1]

    def __getitem__(self, rows: Any) -> "Rows":
        return Rows(*(np.ascontiguousarray(part[:, rows]) for part in (self.ranks, self.scaled, self.shares)))

    def blurred(self, share: float) -> "Rows":
        """As if each value were held by at least this share of the people."""
        return Rows(self.ranks, self.scaled, np.maximum(self.shares, np.float32(share)))

    def keys(self, columns: Sequence[int] | None = None) -> Keys:
        """A hash of each row's cells in these columns, or in all."""
        keys = np.zeros(len(self), np.uint64)
        for column in range(len(self.ranks)) if columns is None else columns:
            keys = (keys ^ (keys >> np.uint64(29)) ^ self.ranks[column].view(np.uint32)) * _MIXER
        return keys


@dataclass(frozen=True)
class Encoding:
    names: list[str]
    is_category: NDArray[np.bool_]
    zeros: Matrix
    """Where the number 0 lies in `Rows.scaled`."""
    tables: list[Rows]


def encode(real: Sequence[pd.DataFrame], others: Sequence[pd.DataFrame] = ()) -> Encoding:
    """Takes floats and text. Quantiles are those of all `real` tables together, so that none of them is favoured."""
    frames, names = [*real, *others], list(real[0])
    people = sum(map(len, real))
    ends = np.cumsum([0, *map(len, frames)])
    ranks, scaled, shares = (np.empty((len(names), ends[-1]), np.float32) for _ in range(3))
    is_category = np.array([real[0][name].dtype.kind == "O" for name in names], dtype=bool)
    zeros = np.zeros(len(names), np.float32)
    for index, name in enumerate(names):
        values = pd.concat([frame[name] for frame in frames], ignore_index=True)
        codes, distinct = pd.factorize(values) if is_category[index] else _sorted_codes(values.to_numpy())
        counts = np.bincount(codes[:people] + 1, minlength=len(distinct) + 1)
        shares[index] = np.maximum(counts, 1)[codes + 1] / people
        if is_category[index] or not counts[1:].any():
            ranks[index] = scaled[index] = np.where(codes < 0, GAP, codes)
            continue
        seen, sizes = distinct[counts[1:] > 0], counts[1:][counts[1:] > 0]
        span = (seen[-1] - seen[0]) or 1.0
        quantiles = [-0.5, *(np.cumsum(sizes) - sizes / 2) / people, 1.5]
        places = np.interp(distinct, np.concatenate([[seen[0] - span], seen, [seen[-1] + span]]), quantiles)
        ranks[index] = np.append(places, GAP)[codes]
        scaled[index] = np.append(np.clip((distinct - seen[0]) / span, -2, 3), GAP)[codes]
        zeros[index] = -seen[0] / span
    tables = [Rows(ranks[:, a:b], scaled[:, a:b], shares[:, a:b]) for a, b in pairwise(ends)]
    return Encoding(names, is_category, zeros, tables)


def _sorted_codes(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    distinct, codes = np.unique(values, return_inverse=True)
    return np.where(np.isnan(values), -1, codes), distinct[~np.isnan(distinct)]
