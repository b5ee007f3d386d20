"""Attention for one new token in each row, at which torch's fused kernel is slow on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from truing import compat
from truing.models.backends.protocols import Network

_NAME = "truing_decoding"
_MIN_WIDTH = 256  # In a narrower model, the further calls cost more than they save.


def gains_from_fast_attention(network: Network) -> bool:
    config = network.config.get_text_config()
    is_plain = compat.attention_implementation(config) == "sdpa" and getattr(config, "hidden_size", 0) >= _MIN_WIDTH
    return is_plain and network.device.type == "cpu" and network.dtype == torch.float32


@contextmanager
def fast_attention(network: Network) -> Iterator[None]:
    """Each pass inside must be given its own additive mask. It gains most where the keys are stored transposed."""
    config = network.config.get_text_config()
    compat.set_attention_implementation(config, _NAME)
    try:
        yield
    finally:
        compat.set_attention_implementation(config, "sdpa")


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    rows, heads, length, size = query.shape
    has_mask = mask is not None and mask.is_floating_point() and mask.shape == (rows, 1, 1, key.shape[2])
    if length > 1 or not has_mask or key.shape[1] != value.shape[1] or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, size)  # Heads that share their keys read them once.
    scores = torch.add(mask, grouped @ key.mT, alpha=options.get("scaling") or size**-0.5)
    return (scores.softmax(-1) @ value).view(rows, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)
