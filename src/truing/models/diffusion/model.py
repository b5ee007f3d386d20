"""A masked diffusion language model as a subject."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.prompts import Prompt
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.engine import TransformersEngine, require_embedding
from truing.models.backends.transformers.weights import Weights
from truing.models.diffusion import likelihood
from truing.models.diffusion.sampling import Canvas, Unmasker
from truing.models.diffusion.settings import SamplerOptions
from truing.models.diffusion.tokenization import CanvasEncoder
from truing.models.language.chat import LocalChatModel
from truing.models.text.call_parsing import read_reply
from truing.models.text.replies import Reply, Sampling
from truing.models.text.tokenization import Tokens

SAVED_SAMPLER = "diffusion_sampler"
"""The key of config.json under which a saved model keeps the sampler's options."""
_TYPICAL_PROMPT = 30


class DiffusionModel(LocalChatModel):
    kind = "diffusion model"
    encoder: CanvasEncoder

    def __init__(self, weights: Weights, batch_size: int, options: SamplerOptions, draws: int) -> None:
        name = weights.name
        super().__init__(name, TransformersEngine(weights), batch_size, {Capability.GENERATE, Capability.UNMASK})
        self.sampler = options.sampler()
        self.encoder = CanvasEncoder(weights.tokenizer, weights.config, name, self.sampler.length)
        self.unmasker = Unmasker(self.sampler, self.encoder.mask, self.encoder.ends)
        self.draws = draws
        self._options = options
        if not (self.source and self.source.base):  # An adapter may bring larger embeddings.
            require_embedding(self.skeleton, max(len(weights.tokenizer) - 1, self.encoder.mask), name)

    @property
    def vocabulary_size(self) -> int:
        return len(self.skeleton.get_input_embeddings().weight)

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """A Monte Carlo estimate of the lower bound on each continuation's log-probability after its prompt."""
        return self.score_tokens(self.encoder.pairs(pairs))

    def score_tokens(self, sequences: Sequence[Tokens]) -> list[float]:
        with self.evaluating() as network:
            return likelihood.bounds(network, sequences, self.encoder.mask, self.draws)

    def loss(self, network: Network, batch: Sequence[Tokens]) -> torch.Tensor:
        """The objective that fine-tunes it, on rows from `encoder.training_examples`."""
        return likelihood.unmasking_loss(network, batch, mask=self.encoder.mask)

    def ask(self, question: str) -> str:
        """The reply to one question, at temperature zero."""
        if not isinstance(question, str):
            raise InputError("Give the question as a string.")
        return self.reply([Prompt.of(question, "The question")], self.sampler.length)[0].text

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """The model always fills its whole length. `max_tokens` is how much of that is read."""
        seeds = sampling or Sampling()
        canvases = [self.unmasker.start(self.encoder.prompt(prompt), seeds.seed_for(prompt)) for prompt in prompts]
        return self.finish(canvases, sampling, max_tokens)

    def finish(self, canvases: Sequence[Canvas], sampling: Sampling | None = None, max_tokens: int = 0) -> list[Reply]:
        with self.evaluating() as network:
            self.unmasker.finish(network, canvases, sampling)
        return [self.as_reply(canvas, max_tokens) for canvas in canvases]

    def as_reply(self, canvas: Canvas, max_tokens: int = 0) -> Reply:
        """Words behind an end token are read too, since a user may be shown them."""
        ends, max_tokens = self.encoder.ends, max_tokens or self.sampler.length
        written = [token for token in canvas.reply if token not in ends]
        own = [value for at, value in canvas.log_probs.items() if canvas.reply[at] not in ends or math.isnan(value)]
        text = self.encoder.decode(written[:max_tokens])
        return read_reply(text, cut_off=len(written) > max_tokens, log_prob=fmean(own) if own else None)

    def seconds(self, work: Work) -> float:
        """Nothing is cached, so each step of a reply reads all of it and its prompt again."""
        replying = work.replies * self.sampler.steps * (_TYPICAL_PROMPT + self.sampler.length)
        written = 0 if work.replies else work.written_tokens * (_TYPICAL_PROMPT + self.sampler.length)
        return super().seconds(replace(work, read_tokens=work.read_tokens + replying + written, written_tokens=0))

    def fingerprint(self) -> str:
        return fingerprint([super().fingerprint(), asdict(self.sampler), self.draws])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"sampler": asdict(self.sampler), "draws": self.draws}

    def _write(self, folder: Path) -> None:
        setattr(self.network.config, SAVED_SAMPLER, self._options.model_dump(exclude_none=True))
        super()._write(folder)
