"""Interim analyses: a check stops early only for a failure, and only at the Haybittle-Peto boundary.

A pass always rests on every item, so stopping early never makes one. docs/runs.md gives what it adds to the chance of
a false failure.
"""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

STRICTER = 50
"""Divides the 5% that an interval leaves out, for one of 99.9%."""
MIN_REPLIES_SAVED = 48
"""Fewer are not worth a second batch, or a report that leaves them out."""
SEARCH_SHARES = (1 / 6, 1 / 3, 2 / 3)
"""A search is slow, and is not batched, so more analyses pay."""


def first_part(items: Sequence[T], share: float = 1 / 3, *, at_least: int = 16) -> list[T]:
    """Items are in random order, so this is a sample of them. A short list is taken whole."""
    size = max(at_least, round(share * len(items)))
    return list(items[:size] if 3 * size <= 2 * len(items) + 1 else items)
