"""Scoring recovered records against true ones."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

from truing.privacy.leakage.coordinates import Space, nearest
from truing.privacy.leakage.precision import Floats, Mask

_TOLERANCE_IN_STEPS = 2.0
_SPREAD_TOLERANCE, _SPREAD_TOLERANCE_IF_ROUNDED = 1e-4, 1e-2
_CANDIDATES = 4


def match_tolerance(space: Space) -> Floats:
    """How far a record may be off in each tested column, in the file's units, and still be the true one."""
    share = _SPREAD_TOLERANCE_IF_ROUNDED if space.is_rounded else _SPREAD_TOLERANCE
    return np.maximum(_TOLERANCE_IN_STEPS * space.units, share * space.spreads)[: space.axes]


def match_records(records: Floats, truth: Floats, tolerance: Floats) -> Mask:
    """Which true rows are among the records. A record stands for one distinct true row at most, and for its repeats."""
    distinct, owners = np.unique(truth, axis=0, return_inverse=True)
    if not len(records) or not len(distinct):
        return np.zeros(len(truth), dtype=bool)
    centre = distinct.mean(axis=0)
    distinct, records = (distinct - centre) / tolerance, (records - centre) / tolerance
    candidates = nearest(distinct, records, _CANDIDATES)
    rows, ranks = np.nonzero(np.abs(records[candidates] - distinct[:, None]).max(axis=2) <= 1 + 1e-9)
    pairs = sparse.csr_array((np.ones(len(rows)), (rows, candidates[rows, ranks])), (len(distinct), len(records)))
    return (maximum_bipartite_matching(pairs, perm_type="column") >= 0)[owners]
