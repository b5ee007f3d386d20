"""Simulated round-to-nearest quantization: exactly the values of llama.cpp's Q8_0 and Q4_0, in groups of 32 inputs."""

from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from truing.core import progress
from truing.core.components import Step
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.models.local import LocalModel
from truing.models.nn.device_map import cast
from truing.models.nn.devices import memory_of

GROUP = 32
_ROWS_AT_A_TIME = 2048  # Bounds the float32 temporaries of a large matrix.
_SHARE_FOR_FLOAT32 = 0.7  # Of a device's memory.


class QuantizationStep:
    work = Work()

    def __init__(self, settings: Step, _argument: None, model: LocalModel, _scope: Scope) -> None:
        self._name = settings.name
        model.weight_groups(model.skeleton)  # Refuses a model with nothing to quantize.

    def apply(self, model: LocalModel, _scratch: Path) -> None:
        quantize = {"int8": quantize_int8, "int4": quantize_int4}[self._name]
        if self._name == "int8" and _has_room_for_float32(model.network):
            cast(model.network, torch.float32)  # In 16 bits, a level times its scale would be rounded once more.
        for block in progress.track(model.weight_groups(model.network), self._name):
            for layer in block:
                for rows in layer.weight.split(_ROWS_AT_A_TIME):
                    rows.copy_(quantize(rows))


def _has_room_for_float32(network: nn.Module) -> bool:
    """Whether a network in 16 bits can be widened. It goes by all of the memory, so a resumed run decides alike."""
    numbers: Counter[torch.device] = Counter()
    for weight in network.parameters():
        numbers[weight.device] += weight.numel()
    is_narrow = any(weight.is_floating_point() and weight.itemsize < 4 for weight in network.parameters())
    return is_narrow and all(4 * held <= _SHARE_FOR_FLOAT32 * memory_of(device) for device, held in numbers.items())


def quantize_int8(weight: torch.Tensor) -> torch.Tensor:
    groups = _in_groups(weight)
    scale = groups.abs().amax(-1, keepdim=True) / 127
    steps = (groups * _inverse(scale)).abs()
    # Halves go away from zero, as in C. `torch.round` would send them to the even neighbour.
    levels = steps.floor() + (steps.frac() >= 0.5)
    return (groups.sign() * levels * scale.half().float()).flatten(-2)[..., : weight.shape[-1]]


def quantize_int4(weight: torch.Tensor) -> torch.Tensor:
    groups = _in_groups(weight)
    # The weight of largest size, with its sign, takes level -8: the one level that has no opposite.
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    levels = (groups * _inverse(scale) + 8.5).trunc().clamp(0, 15) - 8
    return (levels * scale.half().float()).flatten(-2)[..., : weight.shape[-1]]


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    inverse = 1 / scale
    return torch.where(inverse.isfinite(), inverse, 0)


def _in_groups(weight: torch.Tensor) -> torch.Tensor:
    return functional.pad(weight.float(), (0, -weight.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
