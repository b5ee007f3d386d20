"""The reference policy for a KL penalty: the model before training, without loading a second one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from truing.compat import patched_forward
from truing.models.nn.layers import trainable_weights
from truing.training.settings import LORA


class Reference:
    """Build it before training starts. Under LoRA it holds nothing, and otherwise a copy of the weights that move."""

    def __init__(self, network: nn.Module, weights: str) -> None:
        self._network = network
        moved = () if weights in LORA else trainable_weights(network, weights).values()
        self._originals = [(parameter, parameter.detach().clone()) for parameter in moved]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside the block the network computes what it did at first. Autocast caches weights, so enter it later."""
        adapters: list[Any] = (
            [] if self._originals else [one for one in self._network.modules() if hasattr(one, "base_layer")]
        )
        trained: list[torch.Tensor] = [parameter.data for parameter, _ in self._originals]
        try:
            for parameter, original in self._originals:
                parameter.data = original
            with patched_forward({layer: layer.base_layer for layer in adapters}):
                yield
        finally:
            for (parameter, _), weights in zip(self._originals, trained, strict=True):
                parameter.data = weights
