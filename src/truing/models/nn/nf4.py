"""Temporary NF4 quantization of a network's blocks, as QLoRA does (Dettmers et al., arXiv 2305.14314)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from truing.compat import import_bitsandbytes
from truing.models.nn.device_map import running_device, weight_of
from truing.models.nn.layers import find_blocks, matrices

_PACK = 64


def keep_odd_layers_unpacked(network: nn.Module) -> None:
    """On some CPUs bitsandbytes repacks each 4-bit layer at its first pass, and fails on one of an odd size."""
    layers: list[Any] = [layer for layer in network.modules() if hasattr(layer, "support_avx512bf16_for_cpu")]
    for layer in layers:
        layer.support_avx512bf16_for_cpu &= not (layer.out_features % _PACK or layer.in_features % _PACK)


@contextmanager
def in_nf4(network: nn.Module) -> Iterator[dict[nn.Module, nn.Module]]:
    """Puts an NF4 layer in the place of each linear layer of the blocks, and yields the original of each.

    The originals are offloaded meanwhile, and restored unchanged.
    """
    import_bitsandbytes()
    dtype, home_devices = next(network.parameters()).dtype, {}
    linear = {matrix.module for matrix in matrices(find_blocks(network))}
    places = [
        (parent, name, layer)
        for parent in find_blocks(network).modules()
        for name, layer in parent.named_children()
        if layer in linear
    ]
    originals = {}
    try:
        # All leave first, since the device may be full.
        devices = {layer: running_device(layer) for *_, layer in places}
        for *_, layer in places:
            if not layer.weight.is_meta:
                home_devices[layer], layer.weight.data = devices[layer], layer.weight.data.cpu()
        for parent, name, layer in places:
            setattr(parent, name, quantized := _quantize_layer(layer, devices[layer], dtype))
            originals[quantized] = layer
        yield originals
    finally:
        for parent, name, layer in places:
            setattr(parent, name, layer)
        for quantized in originals:
            del quantized.weight
        for layer, device in home_devices.items():
            layer.weight.data = layer.weight.data.to(device)


def _quantize_layer(layer: Any, device: torch.device, dtype: torch.dtype) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = weight_of(layer).T.contiguous() if isinstance(layer, Conv1D) else weight_of(layer)
    form = {"quant_type": "nf4", "compress_statistics": True}
    quantized = Linear4bit(weight.shape[1], len(weight), bias=False, compute_dtype=dtype, device="meta", **form)
    quantized.weight = Params4bit(weight, requires_grad=False, module=quantized, **form).to(device)
    if layer.bias is not None:
        quantized.bias = nn.Parameter(weight_of(layer, "bias").to(device), requires_grad=False)
    quantized.support_avx512bf16_for_cpu = False  # Or a pass without gradients repacks it into a form that has none.
    return quantized
