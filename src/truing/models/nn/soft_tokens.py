"""Token ids that stand for given vectors, such as an image's features or a learnt memory.

They are negative, and become vectors at the embedding layer. So scoring, generating and training need no second
path for them, and a prefix tree reads an image that several questions share only once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from truing.core.fingerprints import derive_seed

_OFFSET_BITS = 18
_BLOCK_BITS = 44

Vectors = Callable[[Any], torch.Tensor]
"""From the network to a block's vectors, as (tokens, width)."""


class SoftTokens:
    def __init__(self) -> None:
        self._blocks: dict[int, Vectors] = {}

    def add(self, key: str, length: int, vectors: Vectors) -> tuple[int, ...]:
        """The ids of a block. They depend on its key alone, so batches are the same whatever was added before."""
        block = derive_seed(0, key) % (1 << _BLOCK_BITS)
        self._blocks[block] = vectors
        return tuple(~(block << _OFFSET_BITS | offset) for offset in range(length))

    @contextmanager
    def read_by(self, network: Any) -> Iterator[None]:
        """Within this, the network takes these ids. Another table may be open on it too."""
        places: list[tuple[int, torch.Tensor, torch.Tensor]] = []

        def hide(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            ids, codes = arguments[0], ~arguments[0]
            blocks = codes >> _OFFSET_BITS
            places.clear()
            for block in blocks[ids < 0].unique().tolist():
                if block in self._blocks:
                    where = blocks == block
                    places.append((block, where, codes[where] % (1 << _OFFSET_BITS)))
                    ids = ids.masked_fill(where, 0)
            return (ids, *arguments[1:])

        def fill(_: nn.Module, __: Any, embedded: torch.Tensor) -> torch.Tensor:
            for block, where, offsets in tuple(places):
                embedded = embedded.index_put((where,), self._blocks[block](network).to(embedded)[offsets])
            return embedded

        layer = network.get_input_embeddings()
        with layer.register_forward_pre_hook(hide), layer.register_forward_hook(fill):
            yield
