"""The transformers backend's engines: one for any network, and one that also generates and scores."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from truing.core.errors import InputError
from truing.core.subjects import Capability, Work
from truing.models.backends.logits import LogitsEngine, LogitsPass
from truing.models.backends.protocols import (
    Generation,
    GenerationRequest,
    Network,
    WeightsEngine,
)
from truing.models.backends.transformers.inference import generation, scoring
from truing.models.backends.transformers.inference.prefix_trees import takes_trees
from truing.models.backends.transformers.saving import write_model
from truing.models.backends.transformers.weights import Weights
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.devices import enough_memory, estimate_seconds, free_memory
from truing.models.nn.hooks import head_inputs
from truing.models.nn.layers import without_dropout
from truing.models.ref import ModelRef
from truing.models.text.tokenization import Tokens, context_of

_OFFLOADED = (
    "Some of its weights wait off the device, where only qlora can change them. Give it more room, with --device all "
    "or a higher --device-memory."
)


class TransformersEngine(WeightsEngine):
    name = "transformers"

    def __init__(self, weights: Weights, ref: ModelRef | None = None, *, lossless: bool = False) -> None:
        self.weights, self.ref, self.network = weights, ref or weights.ref, None
        self.is_offloaded = weights.is_offloaded
        self._lossless = lossless
        self.capabilities = frozenset({Capability.ACTIVATIONS})
        if weights.has_packed_layers:  # They hold no matrices to find, change or train.
            self.capabilities, self.unsupported_reason = frozenset(), "Drop --packed-layers."
        elif weights.is_offloaded:
            self.unsupported_reason = _OFFLOADED
        elif not getattr(weights.config, "quantization_config", None):
            self.capabilities |= {Capability.WEIGHTS, Capability.GRADIENTS}

    def open(self, ref: ModelRef, *, lossless: bool) -> Self:
        return type(self)(self.weights, ref, lossless=lossless)

    def load(self) -> None:
        self.network = self.weights.load(private=bool(self.ref.transforms), lossless=self._lossless)
        self.is_loaded = True

    def release(self, *, collect_garbage: bool = True) -> None:
        was_loaded, self.network, self.is_loaded = self.is_loaded, None, False
        if was_loaded and collect_garbage:
            free_memory(self.parameters)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Without dropout or gradients. A live model gets its training mode back afterwards."""
        network, advice = self.network, "Lower --batch-size, or give shorter items."
        with without_dropout(network), torch.inference_mode(), enough_memory(advice), fast_matmul(network):
            yield

    @property
    def skeleton(self) -> Network:
        return self.weights.skeleton

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    def write(self, folder: Path) -> None:
        write_model(self.network, self.weights, folder)

    def fingerprint(self) -> str:
        return self.weights.fingerprint(self.ref)

    def describe(self) -> dict[str, Any]:
        return self.weights.describe() | {
            "architecture": type(self.skeleton).__name__,
            "parameters": self.parameters,
            "device": str(self.weights.device),
            "dtype": str(self.weights.dtype).removeprefix("torch."),
        }

    def seconds(self, work: Work) -> float:
        return estimate_seconds(work, self.parameters, self.weights.device, self.weights.dtype)


class CausalEngine(TransformersEngine, LogitsEngine):
    def __init__(self, weights: Weights, ref: ModelRef | None = None, *, lossless: bool = False) -> None:
        super().__init__(weights, ref, lossless=lossless)
        self.tokenizer, self.context = weights.tokenizer, context_of(weights.config)

    @property
    def vocabulary_size(self) -> int:
        return len(self.skeleton.get_input_embeddings().weight)

    def end_tokens(self) -> Sequence[int]:
        declared = self.network.generation_config.eos_token_id
        return declared if isinstance(declared, list) else [] if declared is None else [declared]

    def generate(self, request: GenerationRequest) -> list[Generation]:
        self._require_known(request.prompts)
        as_trees = takes_trees(self.network) and not request.keeps_rows
        return generation.generate(self.network, request, as_trees=as_trees)

    def logits(self, sequences: Sequence[Tokens], *, hidden: bool = False) -> Iterator[LogitsPass]:
        self._require_known(sequence.ids for sequence in sequences)
        passes = scoring.passes(self.network, sequences, as_trees=takes_trees(self.network))
        return _with_hidden_states(passes, self.network) if hidden else passes

    def output_layer(self) -> tuple[nn.Linear, float | None]:
        layer = self.network.get_output_embeddings()
        if type(layer) is not nn.Linear or layer.weight.is_meta:
            raise NotImplementedError
        return layer, getattr(self.network.config.get_text_config(), "final_logit_softcapping", None)

    def _require_known(self, rows: Iterable[Sequence[int]]) -> None:
        require_embedding(self.network, max(map(max, rows), default=0), self.weights.name)


def _with_hidden_states(passes: Iterable[LogitsPass], network: Network) -> Iterator[LogitsPass]:
    with head_inputs(network) as inputs:
        for found in passes:
            is_known = bool(inputs) and len(inputs[-1]) == len(found.logits)
            yield found._replace(hidden=inputs[-1] if is_known else None)
            inputs.clear()


def require_embedding(network: Network, largest_token: int, name: str) -> None:
    size = len(network.get_input_embeddings().weight)
    if largest_token >= size:
        raise InputError(
            f"The tokenizer of {name} gives token {largest_token:,}, and its embeddings end at {size - 1:,}. "
            "Save the model with the tokenizer that it was trained with."
        )
