"""Which sequences share a llama.cpp context, and in which order their tokens are read so that prefixes are shared."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truing.models.text.tokenization import shared_length

Row = Sequence[int]


@dataclass(frozen=True)
class Segment:
    """Tokens that several rows have in common. They are read once, into the sequence of the first member."""

    members: list[int]
    start: int
    end: int
    parent: int
    """The sequence that holds all that comes before."""


def groups(rows: Sequence[Row], extra: Sequence[int], cells: int, sequences: int) -> Iterator[tuple[list[int], int]]:
    """Neighbours in sorted order, as many as fit, each with room for `extra` tokens; and the cells that they need."""
    group: list[int] = []
    used = 0
    for index in sorted(range(len(rows)), key=lambda index: tuple(rows[index])):
        size = len(rows[index]) + extra[index]
        shared = shared_length(rows[group[-1]], rows[index]) if group else 0
        if group and (used + size - shared > cells or len(group) == sequences):
            yield group, used
            group, used, shared = [], 0, 0
        group.append(index)
        used += size - shared
    if group:
        yield group, used


def levels(rows: Sequence[Row]) -> Iterator[list[Segment]]:
    """The prefix tree of sorted rows, depth by depth. At the end, sequence `i` holds row `i`."""

    def branches(members: Sequence[int], start: int) -> Iterator[Segment]:
        # A row that ends here is a branch of its own, with no tokens.
        for _, found in itertools.groupby(members, lambda row: rows[row][start] if start < len(rows[row]) else ~row):
            own = list(found)
            yield Segment(own, start, shared_length(rows[own[0]], rows[own[-1]]), members[0])

    level = list(branches(range(len(rows)), 0))
    while level:
        yield level
        level = [child for one in level if len(one.members) > 1 for child in branches(one.members, one.end)]
