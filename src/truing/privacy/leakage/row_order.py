"""Leakage through row order. Oversamplers keep the real rows first, and append the synthetic ones by class."""

from collections.abc import Mapping

import numpy as np

from truing.privacy.leakage.precision import Indices
from truing.privacy.leakage.smote import NEIGHBOURS

_MIN_BLOCK = 20  # In a shuffled, balanced table such a run ends the file about twice in a million.
_BALANCE_TOLERANCE = 0.05  # ADASYN balances the classes only roughly.
_MOSTLY = 0.9


def leading_rows(classes: Mapping[str, Indices]) -> dict[str, int]:
    """For each class with a block of rows appended at the end, how many of its rows come before that block."""
    pending = sorted(classes, key=lambda name: classes[name][-1])
    leading: dict[str, int] = {}
    end = classes[pending[-1]][-1] + 1
    while len(pending) > 1:
        rows = classes[name := pending.pop()]
        breaks = np.flatnonzero(np.diff(rows) > 1)
        before = int(breaks[-1]) + 1 if len(breaks) else 0
        if rows[-1] != end - 1 or before <= NEIGHBOURS or len(rows) - before < _MIN_BLOCK:
            break
        leading[name], end = before, rows[before]
    return leading


def looks_topped_up(name: str, leading: Mapping[str, int], classes: Mapping[str, Indices]) -> bool:
    """Whether an appended block is most of its class, and balances it with a class that has none."""
    size = len(classes[name])
    is_balanced = any(
        abs(len(rows) - size) <= _BALANCE_TOLERANCE * size for other, rows in classes.items() if other not in leading
    )
    return name in leading and leading[name] <= size / 2 and is_balanced


def are_contiguous(picked: Indices, rows: Indices) -> bool:
    """Whether the picked points are the first of their class in the file, or the last. `rows` places every point."""
    ranks = np.argsort(np.argsort(rows))[picked]
    if not NEIGHBOURS < len(ranks) < _MOSTLY**2 * len(rows):
        return False
    return bool(max(np.mean(ranks < len(ranks)), np.mean(ranks >= len(rows) - len(ranks))) >= _MOSTLY)
