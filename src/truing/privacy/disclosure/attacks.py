"""Singling out, linkability and attribute inference, as defined for Anonymeter (Giomi et al., 2023)."""

from collections.abc import Sequence

import numpy as np

from truing.privacy.disclosure.controls import Game
from truing.privacy.disclosure.encoding import GAP, Encoding, Matrix, Rows
from truing.privacy.leakage.collinearity import block_slices
from truing.privacy.leakage.precision import Indices, Mask

_BLOCK = 30_000
_JITTER = 1e-5
_TOLERANCE = 0.05
_PREDICATE_COLUMNS = 3
_ATTEMPTS_FOR_EACH = 40


def nearest_rows(game: Game, column_sets: Sequence[Sequence[int]]) -> Indices:
    """For each set of columns and each person, the nearest row by Gower distance.

    Ties are broken at random, and in opposite ways for consecutive sets. Otherwise one row would win for everyone.
    """
    rng, signs = np.random.default_rng(0), np.resize(np.array([_JITTER, -_JITTER], np.float32), len(column_sets))
    people, table = game.people.scaled, game.table.scaled
    used = sorted({column for columns in column_sets for column in columns})
    selection = np.array([np.isin(used, columns) for columns in column_sets], dtype=np.float32)
    people, table = people[used], table[used]
    nearest = np.empty((len(column_sets), len(game.people)), np.intp)
    for block in block_slices(len(game.people), len(game.table), _BLOCK):
        gaps = np.abs(people[:, block, None] - table[:, None])
        distances = (selection @ np.minimum(gaps, 1, out=gaps).reshape(len(used), -1)).reshape(-1, *gaps.shape[1:])
        jitter = rng.random(gaps.shape[1:], dtype=np.float32)
        for of_one_set, sign in zip(distances, signs, strict=True):
            of_one_set += sign * jitter
        if game.owners:
            distances[:, game.owners[0][block, None] == game.owners[1]] = np.inf
        nearest[:, block] = distances.argmin(axis=2)
    return nearest


def linked(game: Game, splits: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Mask:
    """For each split of the columns and each person: do both parts point to the same row?"""
    nearest = nearest_rows(game, [part for split in splits for part in split])
    return np.asarray(nearest[::2] == nearest[1::2])


def inferred(game: Game, questions: Sequence[tuple[Sequence[int], int]], encoding: Encoding) -> Mask:
    """For each (known columns, secret) and each person: has the nearest row their secret? A number may be 5% off."""
    sets = list(dict.fromkeys(tuple(known) for known, _ in questions))
    nearest = dict(zip(sets, nearest_rows(game, sets), strict=True))
    right = []
    for known, secret in questions:
        truth, guess = game.people.scaled[secret], game.table.scaled[secret, nearest[tuple(known)]]
        is_exact = encoding.is_category[secret] | (guess == GAP) | (truth == GAP)
        allowed = np.where(is_exact, 0, _TOLERANCE * np.abs(guess - encoding.zeros[secret]))
        right.append(np.abs(truth - guess) <= allowed)
    return np.array(right)


def singled_out(table: Rows, people: Rows, is_category: Mask, attacks: int, seed: int) -> Mask:
    """Makes up to `attacks` predicates that each fit one row of the table. Does each fit exactly one person too?

    A predicate takes three cells of a row: a category as it is, and a number as a bound away from the median.
    """
    rng, cells = np.random.default_rng(seed), table.scaled
    medians = np.array([np.median(column[column != GAP]) if (column != GAP).any() else GAP for column in cells])
    found: dict[bytes, bool] = {}
    for _ in range(_ATTEMPTS_FOR_EACH):
        columns = np.sort(rng.random((attacks, len(cells))).argsort(axis=1)[:, :_PREDICATE_COLUMNS], axis=1)
        values = cells[columns, rng.integers(len(table), size=(attacks, 1))]
        is_equality, is_high = is_category[columns] | (values == GAP), values > medians[columns]
        low = np.where(is_equality | is_high, values, np.float32(GAP + 1))
        high = np.where(is_equality | ~is_high, values, np.float32(np.inf))
        kept = np.flatnonzero(_count_fitting(cells, columns, low, high) == 1)
        hits = _count_fitting(people.scaled, columns[kept], low[kept], high[kept]) == 1
        found |= {columns[at].tobytes() + values[at].tobytes(): hit for at, hit in zip(kept, hits, strict=True)}
        if len(found) >= attacks or not found:
            break
    return np.array(list(found.values())[:attacks], dtype=bool)


def _count_fitting(cells: Matrix, columns: Indices, low: Matrix, high: Matrix) -> Indices:
    counts = np.empty(len(columns), np.intp)
    for block in block_slices(len(columns), cells.shape[1], _BLOCK):
        chosen = cells[columns[block]]
        counts[block] = ((chosen >= low[block, :, None]) & (chosen <= high[block, :, None])).all(axis=1).sum(axis=1)
    return counts
