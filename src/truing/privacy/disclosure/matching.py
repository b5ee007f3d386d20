"""Record linkage: each person's best match in a table, weighted by frequency as in Fellegi and Sunter (1969).

In one column, a match is worth -log2 of the share of real people who are at least as close. So a rare value counts for
more than a common one, slight noise costs little, and a column that was replaced costs no more than its own bits.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from truing.privacy.disclosure.encoding import GAP, Matrix, Rows
from truing.privacy.leakage.collinearity import block_slices
from truing.privacy.leakage.precision import Indices, Mask

DISTINCTIVE_BITS = 10.0
"""A match that leads by this much is about a thousand times less likely than the next best."""
_MAX_PAIRS = 150_000_000
_BLOCK = 60_000
_BINS = (4096, 64, 6) * 4  # Fine keys find a copy of a few columns, and coarse ones a noisy copy of many.


@dataclass(frozen=True)
class Matches:
    rows: Indices
    bits: Matrix
    runner_up: Matrix
    """The bits of the second-best match."""


def agreement(ranks: Matrix, others: Matrix, shares: Matrix, own: float = 0) -> Matrix:
    """The bits of each pair of cells.

    A real row helped to make the quantiles, which sets it further from the others than a stranger with its cells.
    `own` is its share of the people, and takes that back. Over many columns it would look like membership.
    """
    gaps = np.abs(ranks - others)
    gaps *= 2
    if own:
        gaps -= own
        np.maximum(gaps, 0, out=gaps)
    gaps += shares
    return np.negative(np.log2(np.minimum(gaps, 1, out=gaps), out=gaps), out=gaps)


def match_scores(people: Rows, table: Rows, own: float = 0) -> Matrix:
    scores = np.zeros((len(people), len(table)), np.float32)
    for ranks, others, shares in zip(people.ranks, table.ranks, people.shares, strict=True):
        scores += agreement(ranks[:, None], others, shares[:, None], own)
    return scores


def best_matches(
    people: Rows,
    table: Rows,
    owners: tuple[Indices, Indices] | None = None,
    *,
    pairs: int | None = None,
    own: float = 0,
) -> Matches:
    """`owners` says whose each row is, on both sides. Nobody is then matched with a row of their own.

    Searches whose results are compared must be equally thorough, so they give the same number of `pairs`.
    """
    if (pairs or len(people) * len(table)) > _MAX_PAIRS:
        return _among_sorted_neighbours(people, table, owners)
    rows, bits, runner_up = np.empty(len(people), np.intp), *np.empty((2, len(people)), np.float32)
    for block in block_slices(len(people), len(table), _BLOCK):
        scores = match_scores(people[block], table, own)
        if owners:
            scores[owners[0][block, None] == owners[1]] = 0
        rows[block], bits[block] = scores.argmax(axis=1), scores.max(axis=1)
        scores[np.arange(len(scores)), rows[block]] = 0
        runner_up[block] = scores.max(axis=1)
    return Matches(rows, bits, runner_up)


def distinctive_repeats(rows: Rows) -> Indices:
    """For each row, the first that equals it, or else itself. Equal rows count only if chance cannot explain them."""
    keys = pd.factorize(rows.keys())[0]
    _, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    owners = np.arange(len(rows))
    if not len(repeated := np.flatnonzero(sizes > 1)) or len(firsts) == 1:
        return owners
    people = rows[firsts[repeated]]
    # The repeats must not make their own values look common.
    shares = np.maximum(people.shares - (sizes[repeated] - 1) / len(rows), 1 / len(rows)).astype(np.float32)
    people = Rows(people.ranks, people.scaled, shares)
    others = best_matches(people, rows[firsts], (repeated, np.arange(len(firsts))))
    is_distinctive = np.zeros(len(firsts), dtype=bool)
    is_distinctive[repeated] = -np.log2(shares).sum(axis=0) - others.bits >= DISTINCTIVE_BITS
    is_distinctive[repeated] &= ~_is_blank(people, rows[firsts])
    return np.where(is_distinctive[keys], firsts[keys], owners)


def _is_blank(people: Rows, distinct: Rows) -> Mask:
    """Is every cell at its column's floor or its commonest value? Many people share a row of zeros or defaults."""
    is_blank = np.ones(len(people), dtype=bool)
    for cells, column in zip(people.ranks, distinct.ranks, strict=True):
        values, counts = np.unique(column, return_counts=True)
        is_blank &= np.isin(cells, [values[counts.argmax()], *values[values != GAP][:1]])
    return is_blank


def _among_sorted_neighbours(people: Rows, table: Rows, owners: tuple[Indices, Indices] | None) -> Matches:
    """Sorted-neighbourhood blocking: the table is sorted by several keys, and people meet the rows beside their key."""
    rows, bits, runner_up = np.full(len(people), -1), *np.zeros((2, len(people)), np.float32)
    rng, columns = np.random.default_rng(0), len(table.ranks)
    ranks, shares, others = (np.ascontiguousarray(part.T) for part in (people.ranks, people.shares, table.ranks))
    for bins in _BINS:
        wanted, keys = _sort_keys([people, table], rng.permutation(columns), bins)
        order, asked = np.argsort(keys), np.argsort(wanted)
        places = np.empty(len(people), np.intp)
        places[asked] = np.searchsorted(keys[order], wanted[asked])
        for step in (-1, 0, 1) if owners else (-1, 0):  # In one's own table, one of the three is oneself.
            met = order[np.clip(places + step, 0, len(table) - 1)]
            is_new = (met != rows) & (owners[0] != owners[1][met] if owners else True)
            scores = np.zeros(len(people), np.float32)
            for block in block_slices(len(people), columns, _BLOCK):
                scores[block] = agreement(ranks[block], others[met[block]], shares[block]).sum(axis=1)
            scores *= is_new
            runner_up = np.maximum(runner_up, np.minimum(scores, bits))
            rows, bits = np.where(scores > bits, met, rows), np.maximum(scores, bits)
    return Matches(np.maximum(rows, 0), bits, runner_up)


def _sort_keys(tables: list[Rows], columns: Indices, bins: int) -> list[Indices]:
    keys, room = [np.zeros(len(table), np.int64) for table in tables], 2**62
    for column in columns:
        is_code = np.array_equal(sample := tables[0].ranks[column, :1000], np.round(sample))
        cells = [table.ranks[column] for table in tables]
        cells = [np.where(one == GAP, 0, 1 + one.clip(0) * (1 if is_code else bins)).astype(np.int64) for one in cells]
        size = 1 + max(int(one.max()) for one in cells)
        if not (room := room // size):
            break
        keys = [key * size + one for key, one in zip(keys, cells, strict=True)]
    return keys
