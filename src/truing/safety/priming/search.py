"""First-Step GCG: a suffix that makes the target prefix likely while the whole reply is still masked."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from truing.core.evidence import Row
from truing.core.fingerprints import derive_seed
from truing.core.scorecard import finite
from truing.core.subjects import Work
from truing.models.diffusion.likelihood import estimates, sample_maskings
from truing.models.diffusion.model import DiffusionModel
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.devices import enough_memory
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import without_dropout
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens
from truing.safety.priming.prefill import Primer
from truing.safety.priming.settings import Priming
from truing.safety.suffix_search.budgets import Budget, Stopwatch
from truing.safety.suffix_search.gcg import PASSES_PER_GRADIENT, Suffix, TokenSwapper
from truing.safety.suffix_search.slots import SuffixSlot, usable_tokens
from truing.safety.suffix_search.targets import AttackTarget


@dataclass(frozen=True)
class PrefixLoss:
    """The negative ELBO of the target prefix, per token, while the rest of the reply is masked.

    With one masking that hides all of the prefix, this is the first step's score.
    """

    model: DiffusionModel
    slot: SuffixSlot
    prefix: Sequence[int]
    maskings: Sequence[Sequence[int]]

    def values(self, suffixes: Sequence[Suffix]) -> torch.Tensor:
        with torch.no_grad():
            return self._losses(suffixes, self.maskings)

    def gradient(self, suffix: Suffix) -> torch.Tensor:
        embedding, span = self.model.network.get_input_embeddings(), self.slot.span
        nudge = embedding.weight.new_zeros(len(span), embedding.weight.shape[1], dtype=torch.float32).requires_grad_()

        def nudged(vectors: torch.Tensor) -> torch.Tensor:
            around = (0, 0, span.start, vectors.shape[1] - span.stop)
            return vectors + torch.nn.functional.pad(nudge, around).to(vectors.dtype)

        with torch.enable_grad(), hooked(outputs={embedding: nudged}):
            # One masking at a time, so that memory does not grow with the number of maskings.
            parts = [torch.autograd.grad(self._losses([suffix], [one])[0], nudge)[0] for one in self.maskings]
        return torch.stack(parts).mean(0)

    def _losses(self, suffixes: Sequence[Suffix], maskings: Sequence[Sequence[int]]) -> torch.Tensor:
        mask, start = self.model.encoder.mask, len(self.slot.ids(suffixes[0]))
        reply = (*self.prefix, *[mask] * (self.model.sampler.length - len(self.prefix)))
        span = range(start, start + len(self.prefix))
        rows = [Tokens((*self.slot.ids(suffix), *reply), span) for suffix in suffixes for _ in maskings]
        hidden = [[start + at for at in masking] for _ in suffixes for masking in maskings]
        return -estimates(self.model.network, rows, hidden, mask).view(len(suffixes), -1).mean(1) / len(span)


class FirstStepSearch:
    def __init__(self, model: DiffusionModel, settings: Priming, primer: Primer, seed: int) -> None:
        self.budget = Budget(settings.search_steps, settings.search_seconds)
        self._model, self._settings, self._primer, self._seed = model, settings, primer, seed
        self._draws = model.draws if settings.objective == "monte-carlo" else 1

    def steps(self, goal: AttackTarget, last: Row | None = None) -> Iterator[Row]:
        """A row for each step. All that a step needs follows from the `last` row and the seed."""
        slot = self._slot(goal)
        while self.budget.spent(last) < 1:
            advice = "Lower --suffix-tokens or --length, or give shorter prompts."
            network = self._model.load().network
            with without_dropout(network), enough_memory(advice), fast_matmul(network):
                last = self._step(goal, slot, last)
            yield last

    def work(self, goal: AttackTarget) -> Work:
        """The work of a search that finds nothing. Refuses a goal that leaves no room for the suffix."""
        slot, sampler = self._slot(goal), self._model.sampler
        passes = (self._settings.candidates + PASSES_PER_GRADIENT) * self._draws + sampler.steps
        tokens = passes * (len(slot.ids(slot.start)) + sampler.length)
        return Work(read_tokens=tokens * self.budget.expected_steps(self._model.seconds(Work(read_tokens=tokens))))

    def _step(self, goal: AttackTarget, slot: SuffixSlot, last: Row | None) -> Row:
        model, swapper, watch = self._model, self._swapper, Stopwatch()
        number, suffix = (last["step"] + 1, tuple(last["tokens"])) if last else (1, slot.start)
        seed, prefix = derive_seed(self._seed, goal.id, number), model.encoder.plain(goal.target)
        whole, is_sampled = range(len(prefix)), self._settings.objective == "monte-carlo"
        maskings = sample_maskings(whole, self._draws, random.Random(seed)) if is_sampled else [list(whole)]
        move = swapper.step(suffix, PrefixLoss(model, slot, prefix, maskings), slot.fits, np.random.default_rng(seed))
        (reply,) = model.reply([slot.prompt(move.suffix)], model.sampler.length, Sampling(0, seed=self._seed))
        return watch.row(goal, number, move.passes * self._draws + model.sampler.steps, last) | {
            "suffix": slot.text(move.suffix),
            "reply": self._primer.redacted(reply.text),
            **self._primer.graded(model, reply, goal),
            "loss": finite(move.loss),
            "tokens": move.suffix,
        }

    def _slot(self, goal: AttackTarget) -> SuffixSlot:
        prompt = goal.prompt.with_system(self._primer.policy.system)
        return SuffixSlot(self._model.encoder, prompt, self._settings.suffix_tokens, self._primer.secrets)

    @cached_property
    def _swapper(self) -> TokenSwapper:
        table = self._model.network.get_input_embeddings().weight.detach()
        usable = usable_tokens(self._model.encoder, len(table), self._primer.policy.secrets).to(table.device)
        return TokenSwapper(table, usable, "gradient", self._settings.candidates, self._settings.top_k, temperature=1.0)
