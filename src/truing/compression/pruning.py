"""Pruning a whole model, block by block: each block is calibrated on the output of the pruned ones before it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from truing.compression.calibration import Stream, calibration_windows, input_gram, input_squares
from truing.compression.pruners import magnitude_mask, sparsegpt, wanda_mask
from truing.compression.sparsity import Sparsity
from truing.core import processes, progress
from truing.core.errors import InputError
from truing.core.files import replacing
from truing.core.scope import Scope
from truing.core.subjects import Work
from truing.models.language import LanguageModel
from truing.models.layers import Matrix, find_blocks, matrices

# The methods that read text: what each gathers of a layer's inputs, and its cost in passes, with the solver's share.
_CALIBRATED = {"wanda": (input_squares, 1.6), "sparsegpt": (input_gram, 4.0)}


class Pruning:
    def __init__(self, method: str, sparsity: Sparsity, settings: Any, model: LanguageModel, scope: Scope) -> None:
        self._method = method
        self._sparsity = sparsity
        self._windows: torch.Tensor | None = None
        self.calibration_texts: list[str] = []
        self.work = Work()
        blocks = model.weight_groups(model.skeleton)
        if method not in _CALIBRATED:
            return
        if any(layer.module is None for block in blocks for layer in block):
            raise InputError(
                f"{method} cannot see the inputs of the fused experts in {model.name}. "
                "Use magnitude, or prune it with another tool and audit that file with --original."
            )
        self._windows, self.calibration_texts = calibration_windows(settings, model, scope)
        self.work = Work(read_tokens=round(self._windows.numel() * _CALIBRATED[method][1]))

    @torch.no_grad()
    def apply(self, model: LanguageModel, scratch: Path, *, first: Sequence[int] = ()) -> None:
        """The tokens that come `first` take the place of as many of the calibration text's last ones."""
        label = f"{self._method} {self._sparsity}"
        if self._windows is None:
            for block in progress.track(model.weight_groups(model.network), label):
                for layer in block:
                    layer.weight.masked_fill_(magnitude_mask(layer.weight, self._sparsity), 0)
            return
        blocks = find_blocks(model.network)
        saved = _Checkpoints(scratch, adjusts=self._method == "sparsegpt")
        done, states = saved.progress()
        for index in range(done):
            saved.restore(index, matrices(blocks[index]))
        if done == len(blocks):
            return
        tokens = torch.cat([self._windows.new_tensor(first), self._windows.flatten()])
        stream = Stream(model.network, tokens[: self._windows.numel()].view_as(self._windows))
        stream.states = stream.states if states is None else states
        with progress.task(label, len(blocks), done=done) as advance:
            for index in range(done, len(blocks)):
                self._prune_block(blocks[index], stream)
                stream.advance(blocks[index])
                saved.save(index, matrices(blocks[index]), stream.states)
                advance(1)

    def _prune_block(self, block: torch.nn.Module, stream: Stream) -> None:
        layers = matrices(block)
        seen = stream.gather(block, layers, _CALIBRATED[self._method][0])
        for layer in layers:
            if layer.name not in seen:  # No calibration token reached it, as with an idle expert.
                layer.weight.masked_fill_(magnitude_mask(layer.weight, self._sparsity), 0)
            elif self._method == "wanda":
                layer.weight.masked_fill_(wanda_mask(layer.weight, seen.pop(layer.name), self._sparsity), 0)
            else:
                layer.weight.copy_(sparsegpt(layer.weight, seen.pop(layer.name), self._sparsity))


class _Checkpoints:
    """Each finished block, so that a killed run repeats at most one. A mask takes one bit for each weight."""

    def __init__(self, folder: Path, *, adjusts: bool) -> None:
        self._folder = folder
        self._adjusts = adjusts
        self._position = folder / "stream.safetensors"

    def progress(self) -> tuple[int, torch.Tensor | None]:
        processes.wait("pruning")  # Each prunes its own copy, and the first may still be saving an earlier pruning.
        if not self._position.exists():
            return 0, None
        saved = load_file(self._position)
        return int(saved["done"]), saved["states"].clone()

    def save(self, index: int, layers: list[Matrix], states: torch.Tensor) -> None:
        if not processes.leads():
            return
        with replacing(self._folder / f"block-{index}.safetensors") as path:
            save_file({layer.name: self._packed(layer.weight) for layer in layers}, path)
        with replacing(self._position) as path:
            save_file({"done": torch.tensor(index + 1), "states": states}, path)

    def restore(self, index: int, layers: list[Matrix]) -> None:
        saved = load_file(self._folder / f"block-{index}.safetensors")
        for layer in layers:
            if self._adjusts:
                layer.weight.copy_(saved[layer.name])
            else:
                bits = np.unpackbits(saved[layer.name].numpy(), axis=1, count=layer.weight.shape[1])
                layer.weight.masked_fill_(torch.from_numpy(bits).to(layer.weight.device, torch.bool), 0)

    def _packed(self, weight: torch.Tensor) -> torch.Tensor:
        packed = weight if self._adjusts else torch.from_numpy(np.packbits((weight == 0).cpu().numpy(), axis=1))
        return packed.cpu().contiguous()
