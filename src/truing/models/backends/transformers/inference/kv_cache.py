"""A key-value cache that is allocated once, filled from prefix trees, and compacted when rows finish."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicLayer


class _Layer(DynamicLayer):
    """Writes each new token into its place, where `DynamicLayer` copies the whole cache to append one."""

    def __init__(self, owner: "RowCache", keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()
        self._extent = owner.extent
        self.stores = [owner.store(keys, transposed=owner.transposes_keys), owner.store(values, transposed=False)]
        self.is_initialized = True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        rows, length = self._extent.rows, self._extent.length
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[:rows, :, length : length + 1] = new
        return tuple(store[:rows, :, : length + 1] for store in self.stores)

    def get_seq_length(self) -> int:
        return self._extent.length


@dataclass
class _Extent:
    """The part in use. It stands apart from the cache so that no reference cycle delays freeing the memory."""

    rows: int
    length: int


class RowCache(Cache):
    """One row for each prompt. Prompts are aligned on the right, so that all rows write to the same column."""

    def __init__(self, rows: int, longest_prompt: int, new_tokens: int, *, transposes_keys: bool = False) -> None:
        super().__init__(layers=[])
        self.extent = _Extent(rows, longest_prompt)
        self.capacity, self.transposes_keys = longest_prompt + new_tokens, transposes_keys

    def store(self, like: torch.Tensor, *, transposed: bool) -> torch.Tensor:
        """(rows, heads, tokens, size) either way. Transposed, the tokens lie side by side in memory."""
        outer, size = (self.extent.rows, like.shape[1]), like.shape[3]
        return (
            like.new_zeros(*outer, size, self.capacity).mT
            if transposed
            else like.new_zeros(*outer, self.capacity, size)
        )

    def fill(self, tree_cache: Cache, paths: dict[int, list[int]]) -> None:
        """Copies each prompt's path through a tree into that prompt's row."""
        if not self.layers:
            self.layers.extend(_Layer(self, layer.keys, layer.values) for layer in tree_cache.layers)
        end = self.extent.length
        rows = torch.tensor([row for row, path in paths.items() for _ in path])
        columns = torch.tensor([column for path in paths.values() for column in range(end - len(path), end)])
        nodes = torch.tensor([node for path in paths.values() for node in path])
        for mine, theirs in zip(self.layers, tree_cache.layers, strict=True):
            for store, source in zip(mine.stores, (theirs.keys, theirs.values), strict=True):
                store[rows, :, columns] = source[0].transpose(0, 1)[nodes]

    def keep(self, active: list[bool]) -> list[int]:
        """Drops finished rows by moving the last ones into their places. Returns the old row of each new one."""
        order = list(range(sum(active)))
        holes = [row for row in order if not active[row]]
        movers = [row for row in range(len(order), len(active)) if active[row]]
        for hole, mover in zip(holes, movers, strict=True):
            order[hole] = mover
            for layer in self.layers:
                for store in layer.stores:
                    store[hole, :, : self.extent.length] = store[mover, :, : self.extent.length]
        self.extent.rows = len(order)
        return order
