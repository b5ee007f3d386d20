"""Checkpoints of block-wise pruning."""

from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from truing.core import distributed
from truing.core.files import replacing
from truing.models.nn.layers import Matrix
from truing.training.checkpoints import is_whole

Extras = dict[str, torch.Tensor]
"""The tensors that a pruner stores for a layer besides its weights, such as its layout."""


class Checkpoints:
    """Each finished block, so that a killed run repeats at most one. A mask takes one bit for each weight."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._position = folder / "stream.safetensors"

    def progress(self) -> tuple[int, torch.Tensor | None]:
        """How many blocks are done, and the calibration rows' hidden states after the last of those."""
        # Each process prunes its own copy, and the main one may still be saving an earlier pruning.
        distributed.barrier("pruning")
        if not is_whole(self._position):
            return 0, None
        saved = load_file(self._position)
        if not all(is_whole(self._block(index)) for index in range(int(saved["done"]))):
            return 0, None
        return int(saved["done"]), saved["states"].clone() if "states" in saved else None

    def save(
        self,
        index: int,
        layers: list[Matrix],
        extras: dict[str, Extras],
        states: torch.Tensor | None,
        *,
        adjusted: bool,
    ) -> None:
        if not distributed.is_main_process():
            return
        tensors = {layer.name: layer.weight if adjusted else _zeros_as_bits(layer.weight) for layer in layers}
        tensors |= {f"{name}/{key}": tensor for name, own in extras.items() for key, tensor in own.items()}
        with replacing(self._block(index)) as path:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
        with replacing(self._position) as path:
            save_file({"done": torch.tensor(index + 1)} | ({} if states is None else {"states": states}), path)

    def restore(self, index: int, layers: list[Matrix], *, adjusted: bool) -> None:
        saved = load_file(self._block(index))
        for layer in layers:
            if adjusted:
                layer.weight.copy_(saved[layer.name])
            else:
                bits = np.unpackbits(saved[layer.name].numpy(), axis=1, count=layer.weight.shape[1])
                layer.weight.masked_fill_(torch.from_numpy(bits).to(layer.weight.device, torch.bool), 0)

    def extras(self, name: str) -> Extras:
        """One layer's extras, read from disk, since those of a whole large model take gigabytes."""
        for path in self._folder.glob("block-*.safetensors"):
            with safe_open(path, "pt") as file:
                if keys := [key for key in file.keys() if key.startswith(f"{name}/")]:  # noqa: SIM118 - No dict.
                    return {key.removeprefix(f"{name}/"): file.get_tensor(key).clone() for key in keys}
        raise KeyError(name)

    def _block(self, index: int) -> Path:
        return self._folder / f"block-{index}.safetensors"


def _zeros_as_bits(weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.packbits((weight == 0).cpu().numpy(), axis=1))
