"""Device maps through accelerate: sharding a network over GPUs, and offloading the rest to the CPU or disk."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from truing import compat
from truing.core import launch
from truing.core.errors import InputError
from truing.models.nn.devices import own_gpus

_SHARE_FOR_WEIGHTS = 0.8  # The rest is for activations and the key-value cache.


class DeviceMapper:
    """Where each part of a network goes: to `devices` in turn, then to the CPU's memory, and then to disk."""

    def __init__(self, name: str, main: torch.device, *, all_gpus: bool, bytes_each: int | None) -> None:
        from accelerate.utils import get_max_memory

        self._name, self._main = name, main
        devices = own_gpus() if all_gpus else [main.index or 0] if main.type == "cuda" else [main.type]
        self.budgets: dict[int | str, int] = {
            device: bytes_each or int(_SHARE_FOR_WEIGHTS * torch.cuda.get_device_properties(device).total_memory)
            for device in devices
        }
        if main.type == "cuda":
            self.budgets["cpu"] = int(_SHARE_FOR_WEIGHTS * get_max_memory()["cpu"] / launch.rank_info().local_size)

    def device_map(self, skeleton: Any, dtype: torch.dtype) -> dict[str, int | str]:
        from accelerate import infer_auto_device_map
        from accelerate.utils import get_balanced_memory

        nn.Module.to(skeleton, dtype)  # accelerate's own `dtype` can only make a weight narrower.
        options = {"no_split_module_classes": compat.unsplittable_modules(skeleton)}
        budgets = self.budgets
        if sum(isinstance(device, int) for device in budgets) > 1:  # Or the first GPUs would have no room to train in.
            budgets = get_balanced_memory(skeleton, dict(budgets), **options)
        found = dict(infer_auto_device_map(skeleton, dict(budgets), **options))
        # Inputs are made on the device of the first weight, and some checks read the embeddings themselves.
        needed = {next(skeleton.parameters()), skeleton.get_input_embeddings().weight}
        for path in (path for path, weight in skeleton.named_parameters() if weight in needed):
            holders = (part for part in found if not part or f"{path}.".startswith(f"{part}."))
            if any(self._is_offloaded(found[part]) for part in holders):
                raise InputError(
                    f"The device has no room for even the embeddings and one block of {self._name}. "
                    "Raise --device-memory."
                )
        return found

    def offloads(self, device_map: Mapping[str, int | str]) -> bool:
        return any(map(self._is_offloaded, device_map.values()))

    def _is_offloaded(self, place: int | str) -> bool:
        return place == "disk" or (place == "cpu" and self._main.type != "cpu")


def logits_at(network: nn.Module, kept: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """The logits of a pass at the `kept` positions, which stay on the CPU, from where they can index any device.

    accelerate would move them to the first GPU, and the hidden states that they index are on the last.
    """
    root = compat.device_hook(network)
    hooks = [hook for hook in getattr(root, "hooks", [root]) if hasattr(hook, "skip_keys")]
    before = [hook.skip_keys for hook in hooks]
    try:
        for hook, keys in zip(hooks, before, strict=True):
            hook.skip_keys = [*([keys] if isinstance(keys, str) else keys or ()), "logits_to_keep"]
        return network(**inputs, logits_to_keep=kept.cpu()).logits
    finally:
        for hook, keys in zip(hooks, before, strict=True):
            hook.skip_keys = keys


def weight_of(module: nn.Module, name: str = "weight") -> torch.Tensor:
    """Its values, which for an offloaded module are read from the CPU or disk."""
    weight = module.get_parameter(name)
    return compat.device_hook(module).weights_map[name].to(weight.dtype) if weight.is_meta else weight.detach()


def weights_of(network: nn.Module) -> Iterator[torch.Tensor]:
    """The values of its parameters, one at a time."""
    for path, _ in network.named_parameters():
        owner, _, name = path.rpartition(".")
        yield weight_of(network.get_submodule(owner), name)


def running_device(module: nn.Module) -> torch.device:
    weight = module.get_parameter("weight")
    return torch.device(compat.device_hook(module).execution_device) if weight.is_meta else weight.device


def add_to_weight(module: nn.Module, change: Callable[[], torch.Tensor]) -> None:
    def changed(weight: torch.Tensor) -> torch.Tensor:
        addition = change()
        return (weight.to(addition.device) + addition).to(weight)

    _change(module, "weight", changed)


def cast(network: nn.Module, dtype: torch.dtype, *, but: Collection[str] = ()) -> None:
    """transformers refuses any `to` on a network with a device map, and torch's would miss the offloaded weights."""
    for path, module in network.named_modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not tensor.is_floating_point() or f"{path}.{name}" in but:
                continue
            if tensor.is_meta and isinstance(tensor, nn.Parameter):
                _change(module, name, lambda stored: stored.to(dtype))
            tensor.data = tensor.data.to(dtype)


def _change(module: nn.Module, name: str, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """An offloaded weight may lie in the user's own file, so it is changed each time that it is read or saved."""
    weight = module.get_parameter(name)
    if weight.is_meta:
        compat.device_hook(module).weights_map = _Changed(compat.device_hook(module).weights_map, name, change)
    else:
        weight.data = change(weight.data)


@dataclass(frozen=True)
class _Changed:
    stored: Mapping[str, torch.Tensor]
    name: str
    change: Callable[[torch.Tensor], torch.Tensor]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.change(self.stored[name]) if name == self.name else self.stored[name]
