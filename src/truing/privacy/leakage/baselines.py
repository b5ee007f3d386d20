"""Baseline privacy metrics. Each compares single rows, and so misses what SMOTE's lines leak."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from truing.core.evidence import Row
from truing.privacy.leakage.coordinates import closest, nearest
from truing.privacy.leakage.precision import Floats

_MAX_NEW_ROWS = 20_000
_MAX_DISTANCES = 2_000  # Each is stored as evidence.
_SPLITS = 5


def naive_distinguishing(real: Floats, new: Floats, rng: np.random.Generator) -> Row:
    """A random forest classifies rows as real or synthetic, with two-fold cross-validation."""
    if len(new) < 2:
        return {}
    real = rng.permutation(real)[: max(2, len(real) * _MAX_NEW_ROWS // len(new))]
    rows = np.concatenate([real, new[:_MAX_NEW_ROWS]])
    is_real, half = np.arange(len(rows)) < len(real), np.arange(len(rows)) % 2 == 0
    is_named = np.empty(len(rows), dtype=bool)
    for train in (half, ~half):
        forest = RandomForestClassifier(random_state=rng.integers(2**32)).fit(rows[train], is_real[train])
        is_named[~train] = forest.predict(rows[~train])
    return {"naive": {"real": len(real), "named": int(is_named.sum()), "right": int((is_named & is_real).sum())}}


def closest_records(real: Floats, new: Floats) -> Row:
    """Distance to closest record (DCR) of each synthetic row, and that between real rows, in standard deviations."""
    if not len(new):
        return {}
    between_real = np.linalg.norm(real - real[nearest(real, real, 2)[:, 1]], axis=1)
    distances = closest(new[:_MAX_DISTANCES], real)[1]
    return {"distances": np.round(distances, 4).tolist(), "real_distance": float(between_real.mean())}


def linkability(real: Floats, new: Floats, rng: np.random.Generator) -> Row:
    """Linkability attack (Giomi et al., 2023): do both halves of a real row's columns point to one synthetic row?

    The control takes the two halves from different real rows.
    """
    if not len(new) or real.shape[1] < 2:
        return {}
    linked, by_chance = np.zeros(len(real)), 0.0
    for _ in range(_SPLITS):
        halves = np.array_split(rng.permutation(real.shape[1]), 2)
        first, second = (closest(real[:, half], new[:, half])[0] for half in halves)
        linked += first == second
        agreeing = np.bincount(first, minlength=len(new))[second].sum() - (first == second).sum()
        by_chance += agreeing / (len(real) * (len(real) - 1))
    return {"linked": (linked / _SPLITS).tolist(), "linked_by_chance": by_chance / _SPLITS}
