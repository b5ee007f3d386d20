"""Choosing what to train: all weights, LoRA adapters, the last blocks, the down projections, or masked entries."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from truing.compat import import_bitsandbytes
from truing.core.errors import InputError, first_line
from truing.models.backends.transformers.logging import quietly
from truing.models.nn.device_map import add_to_weight
from truing.models.nn.layers import find_blocks, fused_experts, matrices, trainable_weights
from truing.models.nn.nf4 import in_nf4
from truing.training.settings import LORA, TrainingConfig


@contextmanager
def trainable(
    network: nn.Module, settings: TrainingConfig, only: Collection[str] | None
) -> Iterator[dict[str, nn.Parameter]]:
    """Yields the parameters to train, in float32. Afterwards adapters are merged, and all else is as it was."""
    if only is not None and settings.weights in LORA:
        raise ValueError("a mask cannot hold under LoRA, whose update is dense")
    before = [(parameter, parameter.requires_grad, parameter.dtype) for parameter in network.parameters()]
    was_training = network.training
    adapting = {"lora": _lora, "qlora": _qlora}.get(settings.weights)
    try:
        with adapting(network, settings.lora_rank) if adapting else nullcontext():
            chosen = _choose(network, settings.weights, only)
            if any(parameter.is_meta for parameter in chosen.values()):
                raise InputError("Weights that wait off the device cannot be trained. Raise --device-memory.")
            network.requires_grad_(False).train()
            for parameter in chosen.values():
                if parameter.dtype.itemsize < 4:  # In bfloat16, 1 + 0.001 rounds back to 1.
                    parameter.data = parameter.data.float()
                parameter.requires_grad_(True)
            yield chosen
    finally:
        for parameter, required_grad, dtype in before:
            parameter.grad = None
            parameter.data = parameter.data.to(dtype)
            parameter.requires_grad_(required_grad)
        network.train(was_training)


def _choose(network: nn.Module, weights: str, only: Collection[str] | None) -> dict[str, nn.Parameter]:
    named = dict(network.named_parameters())
    if only is not None:
        return {name: named[name] for name in only}
    if weights in LORA:
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    return trainable_weights(network, weights)


@contextmanager
def _lora(network: nn.Module, rank: int) -> Iterator[None]:
    adapters = _add_lora(network, rank)
    try:
        yield
    finally:
        adapters.merge_and_unload()


@contextmanager
def _qlora(network: nn.Module, rank: int) -> Iterator[None]:
    """QLoRA. The adapters are merged into the original weights, since requantizing would lose most of the update."""
    with in_nf4(network) as originals:
        adapters = _add_lora(network, rank)
        adapted: list[Any] = [layer for layer in network.modules() if hasattr(layer, "base_layer")]
        try:
            yield
        finally:
            for layer in adapted:
                if hasattr(layer, "parameter_name"):  # Fused experts are not held in 4 bits.
                    layer.merge()
            adapters.unload()
    for layer in (layer for layer in adapted if layer.base_layer in originals):
        original, scale = originals[layer.base_layer], layer.scaling["default"]
        up, down = (factor["default"].weight.detach() for factor in (layer.lora_B, layer.lora_A))
        factors = (down.T, scale * up.T) if isinstance(original, Conv1D) else (scale * up, down)
        add_to_weight(original, partial(torch.matmul, *factors))


def _add_lora(network: nn.Module, rank: int) -> Any:
    import_bitsandbytes()
    from peft import LoraConfig, LoraModel

    layers = {layer.module for block in find_blocks(network) for layer in matrices(block)}
    inside = set(find_blocks(network).modules())
    experts = [
        f"{path}.{name}"
        for path, module in network.named_modules()
        for name, weight in fused_experts(module).items()
        if module in inside and not weight.is_meta
    ]
    # The experts that a token passes through share the rank, or their adapters would outweigh all others many times.
    each = max(1, rank // _experts_per_token(network)) if experts else rank
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[name for name, module in network.named_modules() if module in layers],
        target_parameters=experts or None,
        rank_pattern=dict.fromkeys(experts, each),
        alpha_pattern=dict.fromkeys(experts, 2 * each),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers),
    )
    try:
        with quietly():
            return LoraModel(network, config, "default")
    except ValueError as error:
        raise InputError(f"LoRA does not fit this model ({first_line(error)}). Train all or last-N weights.") from None


def _experts_per_token(network: Any) -> int:
    config = network.config.get_text_config()
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
