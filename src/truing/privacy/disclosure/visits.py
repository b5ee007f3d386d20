"""Finding the rows of one person, such as their visits, where no column tells whose they are."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from truing.privacy.disclosure.encoding import Rows
from truing.privacy.disclosure.matching import DISTINCTIVE_BITS, match_scores
from truing.privacy.leakage.collinearity import block_slices
from truing.privacy.leakage.precision import Indices

MAX_LINKED_ROWS = 12_000
_MAX_VISITS = 50
_MIN_ROWS = 100  # Among fewer, chance leads are too common.
_SAMPLE, _PAIRS_SAMPLED, _BLOCK = 200, 20_000_000, 60_000
_COMMON, _MIN_FOUND = 0.1, 5


def has_visits(rows: Rows, owners: Indices) -> bool:
    """Do many rows have a few others that match them far better than all the rest do?"""
    if len(rows) < _MIN_ROWS:
        return False
    size = min(len(rows), _SAMPLE, max(_MIN_FOUND, _PAIRS_SAMPLED // len(rows)))
    sample = np.random.default_rng(0).choice(len(rows), size, replace=False)
    found = len(np.unique(_links(rows, owners, sample, DISTINCTIVE_BITS)[0]))
    return found >= max(_MIN_FOUND, _COMMON * size)


def link_visits(rows: Rows, owners: Indices) -> Indices:
    """The owners, merged wherever their rows match in that way."""
    ends = owners[_links(rows, owners, np.arange(len(rows)), DISTINCTIVE_BITS / 2)]
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(owners.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][owners])


def _links(rows: Rows, owners: Indices, asked: Indices, lead: float) -> Indices:
    """Pairs of a row and each of its best matches, down to the last that leads the next by `lead` bits."""
    # An equal row is natural, or has the same owner already.
    keys, most, links = rows.keys(), min(_MAX_VISITS, len(rows) // 4), [np.empty((2, 0), np.intp)]
    for block in block_slices(len(asked), len(rows), _BLOCK):
        for row, scores in zip(asked[block], match_scores(rows[asked[block]], rows), strict=True):
            others = np.flatnonzero((owners != owners[row]) & (keys != keys[row]))
            if len(others) <= 2 * most:
                continue
            best = others[np.argpartition(-scores[others], 2 * most)[: 2 * most + 1]]
            best = best[np.argsort(-scores[best])]
            top = scores[best]
            # Chance leads grow with the number of columns, and so does the spread of the matches behind them.
            needed = np.maximum(lead, top[1 : most + 1] - top[most + 1 :])
            if len(drops := np.flatnonzero(top[:most] - top[1 : most + 1] > needed)):
                links.append(np.stack(np.broadcast_arrays(row, best[: drops[-1] + 1])))
    return np.concatenate(links, axis=1)
