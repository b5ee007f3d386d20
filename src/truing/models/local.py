"""What every subject with local weights shares: loading on first use, altered copies, saving and releasing."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from truing.core import distributed, progress
from truing.core.subjects import Capability, Work, bare
from truing.models.backends.transformers.inference.cpu_matmul import fast_matmul
from truing.models.backends.transformers.saving import write_model
from truing.models.backends.transformers.weights import Network, Weights
from truing.models.nn.devices import enough_memory, estimate_seconds, free_memory
from truing.models.nn.layers import Matrix, find_blocks, matrices, without_dropout
from truing.models.sources.files import ModelSource

_TRAINABLE = frozenset({Capability.WEIGHTS, Capability.GRADIENTS})
_OFFLOADED = (
    "Some of its weights wait off the device, where only qlora can change them. Give it more room, with --device all "
    "or a higher --device-memory."
)


class LocalModel:
    unsupported_reason = ""
    """Why it lacks a capability that its kind has, and the fix."""

    def __init__(self, name: str, weights: Weights, batch_size: int, abilities: set[Capability]) -> None:
        self.name = name
        self.batch_size = batch_size
        self.capabilities = frozenset({*abilities, Capability.ACTIVATIONS})
        self._is_offloaded: bool = getattr(weights, "is_offloaded", False)
        if self._is_offloaded:
            self.unsupported_reason = _OFFLOADED
        elif not getattr(weights.config, "quantization_config", None):
            self.capabilities |= _TRAINABLE
        if getattr(weights, "has_packed_layers", False):  # They hold no matrices to find, change or train.
            self.capabilities, self.unsupported_reason = frozenset(abilities), "Drop --packed-layers."
        self.source: ModelSource | None = getattr(weights, "source", None)
        self._weights = weights
        self._changes: tuple[Callable[[Any], None], ...] = ()
        self._lossless = False
        self._network: Network | None = None

    @property
    def network(self) -> Network:
        if self._network is None:
            with progress.task("loading weights", 1, logged=False):
                self._network = self._weights.load(private=bool(self._changes), lossless=self._lossless)
            try:
                with enough_memory("Use fewer --calibration-tokens, shorter rows to fine-tune on, or --device cpu."):
                    for change in self._changes:
                        change(self)
            except BaseException:
                self._network = None  # Half-changed weights must never be measured.
                raise
        return self._network

    def load(self) -> None:
        _ = self.network

    @cached_property
    def skeleton(self) -> Network:
        return self._weights.skeleton()

    @contextmanager
    def evaluating(self) -> Iterator[Network]:
        """The network without dropout or gradients. A live model gets its training mode back afterwards."""
        network = self.network
        advice = "Lower --batch-size, or give shorter items."
        with without_dropout(network), torch.inference_mode(), enough_memory(advice), fast_matmul(network):
            yield network

    def altered(self, change: Callable[[Self], None], *, lossless: bool = False) -> Self:
        """Ask for `lossless` weights if they will be saved: an accelerator would round float32 ones to 16 bits."""
        other = copy.copy(self)
        other._network, other._changes, other._lossless = None, (*self._changes, change), lossless
        return other

    def seen_by(self, method: Any) -> Self:
        """With the capabilities that it has for this repair or step."""
        trained = [getattr(method, option, None) for option in ("weights", "finetune_weights")]
        if not self._is_offloaded or "qlora" not in trained or bare(self) is not self:
            return self
        other = copy.copy(self)
        other.capabilities |= _TRAINABLE
        return other

    def weight_groups(self, network: Network) -> list[list[Matrix]]:
        """The matrices that rounding and pruning change, block by block."""
        return [matrices(block) for block in find_blocks(network)]

    def save(self, folder: Path) -> None:
        """Writes an altered model in the precision that its source was stored in, and releases it."""
        if not self._changes:
            raise RuntimeError("only an altered model is saved, since saving casts its weights")
        self.load()

        def write() -> str:
            self._write(self.network, folder)
            return str(folder.absolute())

        # Each process has a staging folder of its own, and the weights are written only once.
        written = Path(distributed.on_main_process("saving the model", write))
        if written != folder.absolute() and not folder.exists():
            folder.symlink_to(written)
        self.release()

    def fingerprint(self) -> str:
        return self._weights.fingerprint()

    def describe(self) -> dict[str, Any]:
        weights = self._weights
        return weights.describe() | {
            "architecture": type(self.skeleton).__name__,
            "parameters": self._size,
            "device": str(weights.device),
            "dtype": str(weights.dtype).removeprefix("torch."),
        }

    def seconds(self, work: Work) -> float:
        return estimate_seconds(work, self._size, self._weights.device, self._weights.dtype)

    def release(self) -> None:
        if self._network is not None:
            self._network = None
            free_memory()

    @property
    def _size(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    def _write(self, network: Network, folder: Path) -> None:
        write_model(network, self._weights, self.source, folder)
