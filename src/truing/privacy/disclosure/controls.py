"""The control: the same attack on people who are not in the table that is attacked."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from truing.privacy.disclosure.encoding import Keys, Rows
from truing.privacy.disclosure.matching import Matches, agreement, best_matches
from truing.privacy.leakage.precision import Indices, Mask

_DECOYS, _PARTNERS_TRIED = 4_000, 20
_MIN_DECOYS = 50
_NOTICEABLE = 0.02
_MAX_TABLE_ROWS = 5_000


@dataclass(frozen=True)
class Game:
    """The people who are attacked, and the table that the attacker holds."""

    people: Rows
    table: Rows
    owners: tuple[Indices, Indices] | None = None
    """Where both are rows of one table: whose each is. An attack may not use a person's own rows."""
    pairs: int | None = None
    own: float = 0
    """Where the table's rows are real ones: each one's share of the people. See `agreement`."""

    @cached_property
    def matches(self) -> Matches:
        return best_matches(self.people, self.table, self.owners, pairs=self.pairs, own=self.own)

    def copied(self, columns: list[int] | None = None) -> Mask:
        """Whether the table holds each person's very cells, in these columns or in all."""
        ours, theirs = self.people.keys(columns), self.table.keys(columns)
        if self.owners is None:
            return is_among(ours, theirs)
        is_wanted = is_among(theirs, ours)
        holders = pd.Series(self.owners[1][is_wanted]).groupby(theirs[is_wanted]).agg(["min", "max"]).reindex(ours)
        return (holders.notna() & holders.ne(self.owners[0], axis="index")).any(axis="columns").to_numpy()

    def part(self, people: Indices | slice, rows: Indices | slice = slice(None)) -> Self:
        owners = self.owners and (self.owners[0][people], self.owners[1][rows])
        return replace(self, people=self.people[people], table=self.table[rows], owners=owners)

    def thinned(self) -> Self:
        """A large table is cut down to each person's best match, and its first rows."""
        if len(self.table) <= _MAX_TABLE_ROWS:
            return self
        return self.part(slice(None), np.union1d(self.matches.rows, np.arange(_MAX_TABLE_ROWS - len(self.people))))


def is_among(keys: Keys, others: Keys) -> Mask:
    return pd.Series(keys).isin(others).to_numpy()


def leave_one_out(real: Rows, owners: Indices) -> Game:
    """For each person, the other real people are a release that owes them nothing."""
    return Game(real, real, (owners, owners))


def decoys_if_needed(real: Rows, owners: Indices, rng: np.random.Generator) -> Rows | None:
    """Made-up people, for a table that lacks the equal rows which its few values should bring about.

    Such a table has had its duplicates dropped, or lists each combination once. Any generator hits some of its rows by
    chance, while its own rows never hit each other, so leaving one out would be no fair control.
    """
    decoys = _crossovers(real, rng)
    if len(decoys) < _MIN_DECOYS:
        return None
    expected, seen = (
        Game(decoys, real).copied().mean(),
        leave_one_out(real, owners).part(slice(_DECOYS)).copied().mean(),
    )
    return decoys if expected > 2 * seen + _NOTICEABLE else None


def _crossovers(real: Rows, rng: np.random.Generator) -> Rows:
    """Each takes every cell from one of two similar people, and equals neither."""
    first = real[rng.integers(len(real), size=_DECOYS)]
    tried = rng.integers(len(real), size=(_PARTNERS_TRIED, _DECOYS))
    bits = [agreement(first.ranks, real.ranks[:, rows], first.shares).sum(axis=0) for rows in tried]
    second = real[tried[np.argmax(bits, axis=0), np.arange(_DECOYS)]]
    is_first = rng.random(first.ranks.shape) < 0.5
    mixed = Rows(*(np.where(is_first, *pair) for pair in zip(vars(first).values(), vars(second).values(), strict=True)))
    return mixed[(mixed.keys() != first.keys()) & (mixed.keys() != second.keys())]
