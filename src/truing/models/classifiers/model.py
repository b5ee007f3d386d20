"""A classifier as a subject."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import nn

from truing.core.batches import in_batches
from truing.core.errors import InputError, first_line
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability
from truing.core.wording import count
from truing.data.labelled import Input
from truing.data.messages import Conversation
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.engine import TransformersEngine
from truing.models.classifiers.inputs import Feed, ImageFeed, TextFeed
from truing.models.classifiers.settings import STATE_FILE, live_modality
from truing.models.classifiers.weights import LiveClassifier, PlainModule, StoredClassifier
from truing.models.local import LocalModel
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import Matrix, matrices_before_head
from truing.models.text.tokenization import Encoder, context_of

_MAX_TEXT_BATCH = 16  # Sorted by length, so few rows at a time waste little on padding.
_MIN_WEIGHTS_WORTH_FREEING = 1_000_000  # Collecting garbage takes longer than running a smaller model.
_PIXELS_PER_TOKEN = 256  # For the estimate alone: an image costs about what a transformer pays for its patches.


class Classifier(LocalModel):
    kind = "classifier"
    engine: TransformersEngine

    def __init__(
        self, weights: StoredClassifier | LiveClassifier | PlainModule, batch_size: int, classes: Sequence[str] = ()
    ) -> None:
        super().__init__(weights.name, TransformersEngine(weights), batch_size, {Capability.CLASSIFY})
        self.modality = weights.modality
        """`text` or `image`, and None for a plain module."""
        self.feed = {"text": TextFeed, "image": ImageFeed, None: Feed}[self.modality](weights)
        self.is_multi_label = getattr(weights.config, "problem_type", None) == "multi_label_classification"
        self._named = tuple(classes)
        stored = getattr(weights.config, "id2label", None) or {}
        own = tuple(str(stored[index]) for index in sorted(stored))
        self._outputs = max(2, len(own)) if own else None
        has_names = len(own) > 1 and own != tuple(f"LABEL_{index}" for index in range(len(own)))
        self.classes = self._named or (own if has_names else ())
        """The names of the outputs, in order. Empty where the model has none."""

    def logits(self, inputs: Sequence[Input]) -> torch.Tensor:
        """One row for each input, in float32 on the CPU. Text is cut at the model's context."""
        is_text = self.modality == "text"
        order = sorted(range(len(inputs)), key=lambda row: len(str(inputs[row])) if is_text else 0)
        size = min(self.batch_size, _MAX_TEXT_BATCH) if is_text else self.batch_size
        batches = in_batches([inputs[row] for row in order], size)
        with self.reading() as network:
            found = torch.cat([self.forward(network, batch).float().cpu() for batch in batches])
        return found[torch.tensor(order).argsort()]

    @contextmanager
    def reading(self) -> Iterator[Network]:
        """As `evaluating`, for the user's inputs: one that the network cannot take is bad input."""
        try:
            with self.evaluating() as network:
                yield network
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, KeyError, AttributeError) as error:
            fix = "Give inputs of the one shape that it was trained on; it must return a row of logits for each."
            raise InputError(f"{self.name} cannot read these inputs: {first_line(error)}. {fix}") from error

    def rewards(self, exchanges: Sequence[Conversation]) -> list[float]:
        """A reward model's score for each last reply: through its chat template, or else as a pair of texts."""
        if not self.engine.weights.tokenizer.chat_template:
            pairs = [("\n".join(turn.content for turn in turns[:-1]), turns[-1].content) for turns in exchanges]
            return self.logits(pairs)[:, -1].tolist()
        encoder = Encoder(self.engine.weights.tokenizer, context_of(self.engine.weights.config), self.name)
        rows = [encoder.transcript(turns, "A reply to rate") for turns in exchanges]
        with self.evaluating() as network:
            return [float(network(torch.tensor([row], device=network.device)).logits[0, -1]) for row in rows]

    def forward(self, network: Network, inputs: Sequence[Input]) -> torch.Tensor:
        """The logits of one batch, with their graph. A lone output z, as under a sigmoid, becomes (0, z)."""
        logits = torch.cat([self.feed.logits(network, batch) for batch in self._passes(inputs)])
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def with_features(self, network: Network, inputs: Sequence[Input]) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits, and without a graph, what the last linear layer read. A module with none gives its logits."""
        logits, features, read = [], [], deque[torch.Tensor](maxlen=1)
        linear = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
        with hooked(calls=dict.fromkeys(linear, lambda arguments, _: read.extend(arguments[:1]))):
            for batch in self._passes(inputs):
                logits.append(self.forward(network, batch))
                last = (read[0] if read and len(read[0]) == len(batch) else logits[-1]).detach()
                features.append(last.reshape(len(batch), -1, last.shape[-1]).mean(1))
        return torch.cat(logits), torch.cat(features)

    def class_count(self, example: Input) -> int:
        """A plain module tells only by being run."""
        self._outputs = self._outputs or self.logits([example]).shape[1]
        if self._named and len(self._named) != self._outputs:
            given = count(len(self._named), "name")
            raise InputError(f"--classes has {given}, and {self.name} has {self._outputs} classes. Name each once.")
        return self._outputs

    def tokens(self, given: Input) -> int:
        """The size of an input, for the estimate of time."""
        if isinstance(self.feed, TextFeed):
            return len(self.feed.encode([given])["input_ids"][0])
        return max(1, math.prod(getattr(given, "shape", (224, 224))[-2:]) // _PIXELS_PER_TOKEN)

    def weight_groups(self, network: Network) -> list[list[Matrix]]:
        return [[matrix] for matrix in matrices_before_head(network, writable=network is not self.skeleton)]

    def complete(self, target: Any) -> Any:
        """A state dict is read into a copy of this module, and a lone live model gets this one's preprocessing."""
        weights = self.engine.weights
        if isinstance(target, nn.Module) and weights.tokenizer is not None and live_modality(target) == self.modality:
            return target, weights.tokenizer
        if self.modality is None and isinstance(target, str | os.PathLike) and (Path(target) / STATE_FILE).exists():
            stored = PlainModule(self.skeleton, weights.tokenizer, Path(target) / STATE_FILE)
            stored.name = str(target)
            return Classifier(stored, self.batch_size, self._named)
        return target

    def fingerprint(self) -> str:
        return fingerprint([super().fingerprint(), self._named]) if self._named else super().fingerprint()

    def release(self) -> None:
        self.engine.release(collect_garbage=self.engine.parameters >= _MIN_WEIGHTS_WORTH_FREEING)

    def _passes(self, inputs: Sequence[Input]) -> list[Sequence[Input]]:
        return in_batches(inputs, self.feed.max_batch_size or len(inputs))

    def _write(self, folder: Path) -> None:
        if self.modality:
            super()._write(folder)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            save_model(self.network, str(folder / STATE_FILE))
