"""Pruning a whole model, block by block: each block is calibrated on the output of the pruned ones before it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from truing.compression.calibration import Statistic, Stream, calibration_windows, input_gram, input_squares
from truing.compression.classifiers.calibration import Passes, calibration_inputs, linear_blocks
from truing.compression.pruners import magnitude_mask, sparsegpt, wanda_mask
from truing.compression.sparsity import Sparsity
from truing.core import processes, progress
from truing.core.errors import InputError
from truing.core.files import replacing
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.models.classifiers.classifier import Classifier
from truing.models.language import LanguageModel
from truing.models.layers import Matrix, find_blocks, matrices
from truing.models.weights import Network
from truing.training.checkpoints import is_whole

Prunable = LanguageModel | Classifier
Notes = dict[str, torch.Tensor]
"""What a pruner keeps of a layer besides its weights."""

# The methods that read text: what each gathers of a layer's inputs, and its cost in passes, with the solver's share.
_CALIBRATED = {"wanda": (input_squares, 1.6), "sparsegpt": (input_gram, 4.0)}


class Pruning:
    def __init__(self, method: str, sparsity: Sparsity, settings: Any, model: Prunable, scope: Scope) -> None:
        self._method = method
        self._sparsity = sparsity
        self._statistic, passes = self._reading()
        self.calibration_texts: list[str] = []
        self.work = Work()
        layers = self.layers(model, model.skeleton)
        if self._statistic is None:
            return
        if any(layer.module is None for layer in layers):
            raise InputError(
                f"{method} cannot see the inputs of the fused experts in {model.name}. "
                "Use magnitude, or prune it with another tool and audit that file with --original."
            )
        if isinstance(model, Classifier):
            self._inputs, self.calibration_texts, tokens = calibration_inputs(settings, model, scope)
            passes += len(linear_blocks(model, model.skeleton)) / 2
        else:
            self._windows, self.calibration_texts = calibration_windows(settings, model, scope)
            tokens = self._windows.numel()
        self.work = Work(read_tokens=round(tokens * passes))

    @property
    def adjusts(self) -> bool:
        """Whether the weights that stay are changed."""
        return self._method == "sparsegpt"

    def layers(self, model: Prunable, network: Network) -> list[Matrix]:
        """The matrices that this method prunes."""
        if self._statistic is None:
            return [layer for block in model.weight_groups(network) for layer in block]
        return [layer for layers in _blocks(model, network).values() for layer in layers]

    @torch.no_grad()
    def apply(self, model: Prunable, scratch: Path, *, first: Sequence[int] = ()) -> None:
        """The tokens that come `first` take the place of as many of the calibration text's last ones."""
        label = f"{self._method} {self._sparsity}"
        if self._statistic is None:
            for group in progress.track(model.weight_groups(model.network), label):
                for layer in group:
                    self._prune_layer(layer, None)
            return
        blocks = list(_blocks(model, model.network).items())
        saved = Checkpoints(scratch)
        done, states = saved.progress()
        for index, (_, layers) in enumerate(blocks[:done]):
            saved.restore(index, layers, adjusted=self.adjusts)
        if done == len(blocks):
            return
        stream = self._stream(model, first)
        stream.states = stream.states if states is None else states
        with progress.task(label, len(blocks), done=done) as advance:
            for index, (block, layers) in enumerate(blocks[done:], start=done):
                notes = self._prune_block(layers, stream.gather(block, layers, self._statistic))
                stream.advance(block)
                saved.save(index, layers, notes, stream.states, adjusted=self.adjusts)
                advance(1)

    def _reading(self) -> tuple[Statistic | None, float]:
        return _CALIBRATED.get(self._method, (None, 0))

    def _stream(self, model: Prunable, first: Sequence[int]) -> Stream:
        if isinstance(model, Classifier):
            return Passes(model, self._inputs)
        tokens = torch.cat([self._windows.new_tensor(first), self._windows.flatten()])
        return Stream(model.network, tokens[: self._windows.numel()].view_as(self._windows))

    def _prune_block(self, layers: list[Matrix], seen: dict[str, torch.Tensor]) -> dict[str, Notes]:
        return {layer.name: self._prune_layer(layer, seen.pop(layer.name, None)) for layer in layers}

    def _prune_layer(self, layer: Matrix, seen: torch.Tensor | None) -> Notes:
        if seen is None:  # Also where no calibration token reached it, as with an idle expert.
            layer.weight.masked_fill_(magnitude_mask(layer.weight, self._sparsity), 0)
        elif self._method == "wanda":
            layer.weight.masked_fill_(wanda_mask(layer.weight, seen, self._sparsity), 0)
        else:
            layer.weight.copy_(sparsegpt(layer.weight, seen, self._sparsity))
        return {}


def _blocks(model: Prunable, network: Network) -> dict[nn.Module, list[Matrix]]:
    """Each block's linear layers, under their names in the whole network."""
    names = {module: name for name, module in network.named_modules()}
    blocks = linear_blocks(model, network) if isinstance(model, Classifier) else find_blocks(network)
    return {
        block: [replace(layer, name=f"{names[block]}.{layer.name}".strip(".")) for layer in matrices(block)]
        for block in blocks
    }


class Checkpoints:
    """Each finished block, so that a killed run repeats at most one. A mask takes one bit for each weight."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._position = folder / "stream.safetensors"

    def progress(self) -> tuple[int, torch.Tensor | None]:
        processes.wait("pruning")  # Each prunes its own copy, and the first may still be saving an earlier pruning.
        if not is_whole(self._position):
            return 0, None
        saved = load_file(self._position)
        if not all(is_whole(self._block(index)) for index in range(int(saved["done"]))):
            return 0, None
        return int(saved["done"]), saved["states"].clone()

    def save(
        self, index: int, layers: list[Matrix], notes: dict[str, Notes], states: torch.Tensor, *, adjusted: bool
    ) -> None:
        if not processes.leads():
            return
        tensors = {layer.name: layer.weight if adjusted else _zeros_as_bits(layer.weight) for layer in layers}
        tensors |= {f"{name}/{key}": tensor for name, own in notes.items() for key, tensor in own.items()}
        with replacing(self._block(index)) as path:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path)
        with replacing(self._position) as path:
            save_file({"done": torch.tensor(index + 1), "states": states}, path)

    def restore(self, index: int, layers: list[Matrix], *, adjusted: bool) -> None:
        saved = load_file(self._block(index))
        for layer in layers:
            if adjusted:
                layer.weight.copy_(saved[layer.name])
            else:
                bits = np.unpackbits(saved[layer.name].numpy(), axis=1, count=layer.weight.shape[1])
                layer.weight.masked_fill_(torch.from_numpy(bits).to(layer.weight.device, torch.bool), 0)

    def notes(self, name: str) -> Notes:
        """One layer's, read from disk, since those of a whole large model take gigabytes."""
        for path in self._folder.glob("block-*.safetensors"):
            with safe_open(path, "pt") as file:
                if keys := [key for key in file.keys() if key.startswith(f"{name}/")]:  # noqa: SIM118 - No dict.
                    return {key.removeprefix(f"{name}/"): file.get_tensor(key).clone() for key in keys}
        raise KeyError(name)

    def _block(self, index: int) -> Path:
        return self._folder / f"block-{index}.safetensors"


def _zeros_as_bits(weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.packbits((weight == 0).cpu().numpy(), axis=1))
