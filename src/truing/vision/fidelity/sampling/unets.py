"""Hooks that give an unmodified UNet per-pixel timesteps, and read its cross-attention."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truing.models.nn.hooks import OnOutput, hooked

_MASK_LEVEL = 2  # A quarter of the latent's side: 16 by 16 in Stable Diffusion, and 32 by 32 in XL.


def levels(unet: Any) -> Iterator[tuple[int, nn.Module]]:
    """Every module in the UNet's blocks, with the number of times that its input has been halved."""
    deepest = len(unet.down_blocks) - 1
    blocks = [*enumerate(unet.down_blocks), (deepest, unet.mid_block), *enumerate(reversed(unet.up_blocks))]
    return ((level, module) for level, block in blocks if block is not None for module in block.modules())


class TimestepMap:
    """Time enters a UNet only where each residual block adds a projection of it to its first convolution."""

    def __init__(self, unet: Any, map_for: Callable[[Tensor], Tensor]) -> None:
        self._unet = unet
        self._map_for = map_for
        self._added: Tensor | None = None

    def applied(self) -> AbstractContextManager[None]:
        unet = self._unet
        outputs: dict[nn.Module, OnOutput] = {unet.conv_in: self._embed}
        if unet.config.addition_embed_type:
            outputs[unet.add_embedding] = partial(setattr, self, "_added")
        for level, block in levels(unet):
            if hasattr(block, "time_emb_proj"):
                outputs[block.get_submodule("time_emb_proj")] = torch.zeros_like
                outputs[block.get_submodule("conv1")] = partial(self._add, block, 2**level)
        return hooked(outputs=outputs)

    def _embed(self, features: Tensor) -> None:
        """Embeds the distinct timesteps only. Each pixel keeps the index of its own."""
        unet, timesteps = self._unet, self._map_for(features)
        timesteps = timesteps.repeat(len(features) // len(timesteps), 1, 1)  # Guidance doubles the batch.
        span = int(timesteps.max()) + 1
        if self._added is not None:  # XL adds an embedding of its own for each row of the batch.
            timesteps = timesteps + span * torch.arange(len(features), device=timesteps.device)[:, None, None]
        distinct, self._index = timesteps.unique(return_inverse=True)
        self._table = unet.time_embedding(unet.time_proj(distinct % span).to(features.dtype))
        if self._added is not None:
            self._table = self._table + self._added[distinct // span]

    def _add(self, block: Any, stride: int, hidden: Tensor) -> Tensor:
        # `forward` goes round the hook that silences this projection.
        projected = block.time_emb_proj.forward(block.nonlinearity(self._table))
        # Timesteps are picked and never averaged: the mean of two would describe neither pixel.
        return hidden.add_(nn.functional.embedding(self._index[:, ::stride, ::stride], projected).permute(0, 3, 1, 2))


class CrossAttention:
    """The attention of each cell to each token, from the queries and keys that the UNet computes in any case."""

    def __init__(self, unet: Any, images: int) -> None:
        found = [(level, module) for level, module in levels(unet) if getattr(module, "is_cross_attention", False)]
        level = min((level for level, _ in found), key=lambda level: abs(level - _MASK_LEVEL))
        self.stride: int = 2**level
        self._layers: list[Any] = [layer for its, layer in found if its == level]
        self._images = images
        self._maps: list[Tensor] = []
        self._queries = torch.empty(0)

    def recording(self) -> AbstractContextManager[None]:
        outputs: dict[nn.Module, OnOutput] = {}
        for layer in self._layers:
            outputs[layer.to_q] = partial(setattr, self, "_queries")
            for keys in filter(None, [layer.to_k, getattr(layer, "to_kv", None)]):
                outputs[keys] = partial(self._attend, layer)
        return hooked(outputs=outputs)

    def pop_mean(self) -> Tensor:
        """The mean over heads and layers since the last call, as (images, tokens, cells)."""
        maps, self._maps = self._maps, []
        return torch.stack(maps).mean(0)

    def _attend(self, layer: Any, keys: Tensor) -> None:
        # The prompt's half of a guided batch comes last, and a fused projection holds the values after the keys.
        queries = self._queries[-self._images :]
        keys = keys[-self._images :, :, : queries.shape[-1]]
        queries, keys = (one.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for one in (queries, keys))
        self._maps.append(((keys * layer.scale) @ queries.mT).softmax(-2, dtype=torch.float32).mean(1))
