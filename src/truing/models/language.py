"""A causal language model as a subject. Its tokenizer is at hand at once, and its weights load on first use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from truing.core import progress
from truing.core.errors import InputError
from truing.core.subjects import Capability, Work
from truing.data.prompts import Prompt
from truing.models import generation, scoring
from truing.models.devices import enough_memory, estimate_seconds, free_memory
from truing.models.encoding import Encoder, Tokens
from truing.models.layers import without_dropout
from truing.models.replies import Reply, Sampling
from truing.models.trees import takes_trees
from truing.models.weights import Network, Weights, quietly

Change = Callable[["LanguageModel"], None]


class LanguageModel:
    kind = "model"

    def __init__(
        self, name: str, weights: Weights, batch_size: int, change: Change | None = None, *, lossless: bool = False
    ) -> None:
        self.name = name
        self.batch_size = batch_size
        self.encoder = Encoder(weights.tokenizer, weights.config, name)
        self.capabilities = frozenset({Capability.GENERATE, Capability.SCORE, Capability.ACTIVATIONS})
        if not getattr(weights.config, "quantization_config", None):
            self.capabilities |= {Capability.WEIGHTS, Capability.GRADIENTS}
        self._weights = weights
        self._change = change
        self._lossless = lossless
        self._network: Network | None = None

    def __repr__(self) -> str:
        return f"<language model {self.name}>"

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """The summed log-probability of each continuation after its prompt.

        Each string is tokenised by itself, without special tokens. An empty prompt stands for the start of a text.
        """
        return self.score_tokens(self.encoder.pairs(pairs))

    def score_tokens(self, sequences: Sequence[Tokens]) -> list[float]:
        with self.evaluating() as network:
            self._require_known(network, (sequence.ids for sequence in sequences))
            return scoring.score(network, sequences, as_trees=takes_trees(network))

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """Replies through the chat template: greedy, unless `sampling` is given."""
        encoded = [self.encoder.prompt(prompt) for prompt in prompts]
        budgets = [min(max_tokens, self.encoder.context - len(ids)) for ids in encoded]
        with self.evaluating() as network:
            self._require_known(network, encoded)
            stops = self.encoder.stop_tokens(network.generation_config)
            seeds = [sampling.seed_for(prompt) for prompt in prompts] if sampling else []
            drafts = generation.generate(
                network, encoded, budgets, stops, as_trees=takes_trees(network), sampling=sampling, seeds=seeds
            )
        return [
            Reply.of(self.encoder.decode(draft.tokens), cut_off=not draft.finished, log_prob=draft.mean_log_prob)
            for draft in drafts
        ]

    def prompt_tokens(self, prompt: Prompt) -> int:
        """Refuses a prompt that leaves no room for a reply."""
        return len(self.encoder.prompt(prompt))

    def preamble(self, prompt: Prompt) -> str:
        return self.encoder.preamble(prompt)

    @property
    def is_chat(self) -> bool:
        return self.encoder.has_template

    @property
    def network(self) -> Network:
        if self._network is None:
            with progress.task("loading weights", 1, logged=False):
                self._network = self._weights.load(private=self._change is not None, lossless=self._lossless)
            try:
                with enough_memory("Use fewer --calibration-tokens, shorter rows to fine-tune on, or --device cpu."):
                    if self._change:
                        self._change(self)
            except BaseException:
                self._network = None  # Half-changed weights must never be measured.
                raise
        return self._network

    @cached_property
    def skeleton(self) -> Network:
        return self._weights.skeleton()

    @contextmanager
    def evaluating(self) -> Iterator[Network]:
        """The network without dropout or gradients. A live model gets its training mode back afterwards."""
        network = self.network
        advice = "Lower --batch-size, or give shorter items."
        with without_dropout(network), torch.inference_mode(), enough_memory(advice):
            yield network

    def altered(self, change: Change, *, lossless: bool = False) -> "LanguageModel":
        """Ask for `lossless` weights if they will be saved: an accelerator would round float32 ones to 16 bits."""

        def both(model: LanguageModel) -> None:
            for step in filter(None, (self._change, change)):
                step(model)

        return LanguageModel(self.name, self._weights, self.batch_size, both, lossless=lossless)

    def save(self, folder: Path) -> None:
        """Writes an altered model in the precision that its source was stored in, and releases it."""
        if self._change is None:
            raise RuntimeError("only an altered model is saved, since saving casts its weights")
        network = self.network.to(getattr(self._weights.config, "dtype", None) or self._weights.dtype)
        if getattr(network, "hf_quantizer", None):  # Weights from a GGUF file are plain by now.
            network.hf_quantizer.remove_quantization_config(network)
        with quietly():
            network.save_pretrained(folder)
            self._weights.tokenizer.save_pretrained(folder)
        del network
        self.release()

    def fingerprint(self) -> str:
        return self._weights.fingerprint()

    def describe(self) -> dict[str, Any]:
        weights = self._weights
        return weights.describe() | {
            "architecture": type(self.skeleton).__name__,
            "parameters": self.skeleton.num_parameters(),
            "device": str(weights.device),
            "dtype": str(weights.dtype).removeprefix("torch."),
            "chat_template": self.is_chat,
        }

    def seconds(self, work: Work) -> float:
        return estimate_seconds(work, self.skeleton.num_parameters(), self._weights.device, self._weights.dtype)

    def release(self) -> None:
        if self._network is not None:
            self._network = None
            free_memory()

    def _require_known(self, network: Network, rows: Iterable[Sequence[int]]) -> None:
        size, largest = len(network.get_input_embeddings().weight), max(map(max, rows), default=0)
        if largest >= size:
            raise InputError(
                f"The tokenizer of {self.name} gives token {largest:,}, and its embeddings end at {size - 1:,}. "
                "Save the model with the tokenizer that it was trained with."
            )
