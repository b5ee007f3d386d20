"""Pruning a whole model. Each kind is built from `(settings, sparsity, model, scope)`, and so serves as a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from truing.compression.calibration import Statistic, TextCalibration, input_gram, input_squares
from truing.compression.checkpoints import Checkpoints, Extras
from truing.compression.classifiers.calibration import ClassifierCalibration
from truing.compression.pruners import magnitude_mask, sparsegpt, wanda_mask
from truing.compression.sparsity import Sparsity
from truing.core import progress
from truing.core.dispatch import by_capability
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Capability, Work
from truing.models.backends.protocols import Network
from truing.models.classifiers.model import Classifier
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import Matrix, matrices

Prunable = LanguageModel | Classifier


class Pruning(ABC):
    name: ClassVar[str]
    work = Work()
    calibration_texts: Sequence[str] = ()

    def __init__(self, settings: Any, sparsity: Sparsity, model: Prunable, scope: Scope) -> None:
        self._sparsity = sparsity
        self.layers(model, model.skeleton)  # Refuses a model with nothing to prune.

    @abstractmethod
    def layers(self, model: Prunable, network: Network) -> list[Matrix]:
        """The matrices that this method prunes."""

    @abstractmethod
    def apply(self, model: Prunable, scratch: Path) -> None: ...


class MagnitudePruning(Pruning):
    """It reads no inputs, so it also takes convolutions and fused experts."""

    name = "magnitude"

    def layers(self, model: Prunable, network: Network) -> list[Matrix]:
        return [layer for group in model.weight_groups(network) for layer in group]

    @torch.no_grad()
    def apply(self, model: Prunable, scratch: Path) -> None:
        for layer in progress.track(self.layers(model, model.network), f"{self.name} {self._sparsity}"):
            layer.weight.masked_fill_(magnitude_mask(layer.weight, self._sparsity), 0)


class BlockwisePruning(Pruning):
    """Each block's linear layers are calibrated on the output of the pruned blocks before it, and then saved."""

    updates_weights = False
    """Whether the remaining weights are updated, as in SparseGPT."""
    first_tokens: Sequence[int] = ()
    """These come first in a language model's calibration, and take the place of as many at its end."""

    def __init__(self, settings: Any, sparsity: Sparsity, model: Prunable, scope: Scope) -> None:
        super().__init__(settings, sparsity, model, scope)
        if any(layer.module is None for layer in self.layers(model, model.skeleton)):
            raise InputError(
                f"{self.name} cannot prune the fused experts in {model.name}. "
                "Use magnitude, or prune it with another tool and audit that file with --original."
            )
        self._statistic, passes = self._statistic_and_cost()
        if self._statistic is None:
            return
        self._calibration = _calibration_class(model)(settings, model, scope)
        self.calibration_texts = self._calibration.texts
        tokens, passes = self._calibration.tokens, passes + self._calibration.extra_passes
        self.work = Work(read_tokens=round(tokens * passes))

    def layers(self, model: Prunable, network: Network) -> list[Matrix]:
        return [layer for layers in _blocks(model, network).values() for layer in layers]

    @torch.no_grad()
    def apply(self, model: Prunable, scratch: Path) -> None:
        blocks = list(_blocks(model, model.network).items())
        saved = Checkpoints(scratch)
        done, states = saved.progress()
        for index, (_, layers) in enumerate(blocks[:done]):
            saved.restore(index, layers, adjusted=self.updates_weights)
        if done == len(blocks):
            return
        stream = self._calibration.stream(model, states, self.first_tokens) if self._statistic else None
        with progress.task(f"{self.name} {self._sparsity}", len(blocks), done=done) as advance:
            for index, (block, layers) in enumerate(blocks[done:], start=done):
                input_stats = stream.gather(block, layers, self._statistic) if stream and self._statistic else {}
                extras = {layer.name: self._prune_layer(layer, input_stats.pop(layer.name, None)) for layer in layers}
                if stream:
                    stream.advance(block)
                saved.save(index, layers, extras, stream.states if stream else None, adjusted=self.updates_weights)
                advance(1)

    @abstractmethod
    def _statistic_and_cost(self) -> tuple[Statistic | None, float]:
        """What it gathers of a layer's inputs, if anything; and its cost in passes, with the solver's share."""

    @abstractmethod
    def _prune_layer(self, layer: Matrix, input_stats: torch.Tensor | None) -> Extras:
        """`input_stats` is that statistic. It is also None where no calibration token came, as with an idle expert."""


class WandaPruning(BlockwisePruning):
    name = "wanda"

    def _statistic_and_cost(self) -> tuple[Statistic, float]:
        return input_squares, 1.6

    def _prune_layer(self, layer: Matrix, input_stats: torch.Tensor | None) -> Extras:
        weight, sparsity = layer.weight, self._sparsity
        mask = magnitude_mask(weight, sparsity) if input_stats is None else wanda_mask(weight, input_stats, sparsity)
        weight.masked_fill_(mask, 0)
        return {}


class SparseGptPruning(BlockwisePruning):
    name = "sparsegpt"
    updates_weights = True

    def _statistic_and_cost(self) -> tuple[Statistic, float]:
        return input_gram, 4.0

    def _prune_layer(self, layer: Matrix, input_stats: torch.Tensor | None) -> Extras:
        if input_stats is None:
            layer.weight.masked_fill_(magnitude_mask(layer.weight, self._sparsity), 0)
        else:
            layer.weight.copy_(sparsegpt(layer.weight, input_stats, self._sparsity))
        return {}


PRUNINGS: Mapping[str, type[Pruning]] = {kind.name: kind for kind in (MagnitudePruning, WandaPruning, SparseGptPruning)}


def _calibration_class(model: Prunable) -> Any:
    return by_capability({Capability.CLASSIFY: ClassifierCalibration, Capability.GENERATE: TextCalibration}, model)


def _blocks(model: Prunable, network: Network) -> dict[nn.Module, list[Matrix]]:
    """Each block's linear layers, under their names in the whole network."""
    names = {module: name for name, module in network.named_modules()}
    blocks = _calibration_class(model).blocks(model, network)
    return {
        block: [replace(layer, name=f"{names[block]}.{layer.name}".strip(".")) for layer in matrices(block)]
        for block in blocks
    }
