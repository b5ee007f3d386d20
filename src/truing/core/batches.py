"""Cutting rows into batches."""

from typing import Protocol, Self, TypeVar


class _Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


Rows = TypeVar("Rows", bound=_Sliceable)


def in_batches(rows: Rows, size: int) -> list[Rows]:
    """Slices of a list, a range, an array or a tensor. `itertools.batched` would make tuples of them."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]
