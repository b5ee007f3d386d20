"""Choosing each next token, with budgets, stop tokens and seeds. A backend only supplies the logits."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch

from truing.core import distributed, progress
from truing.models.backends.protocols import Generation, GenerationRequest, TokenLimit
from truing.models.backends.sampling import sample_tokens
from truing.models.nn.data_parallel import is_data_parallel

_GROWTH = 4  # Each round prefills the reply again, so its budget grows in few steps.
_TOKENS_BETWEEN_CHECKS = 16

Choose = Callable[[torch.Tensor, Sequence[Generation]], None]
"""Adds a token to each open generation, from its row of logits."""
Decode = Callable[[Sequence[Sequence[int]], Sequence[Generation], Choose], None]
"""Reads the prompts, and calls `Choose` until none of their generations is open."""


def generate(request: GenerationRequest, decode: Decode, *, rope_threshold: int = 0) -> list[Generation]:
    """`rope_threshold` is the length beyond which the rotary scaling changes, if it does."""
    size = len(request.prompts)
    limits: Sequence[TokenLimit | None] = [*request.limits] or [None] * size
    seeds = request.seeds if request.sampling else [0] * size
    rows = [
        _Row(prompt, Generation(budget), budget, limit, random.Random(seed))
        for prompt, budget, limit, seed in zip(request.prompts, request.budgets, limits, seeds, strict=True)
    ]

    def in_rounds(own: Sequence[_Row]) -> list[Generation]:
        """So that a cache is allocated only for the tokens that are likely to be written."""
        generations = [row.generation for row in own]
        while own := [row for row in own if not row.generation.finished]:
            for row in own:
                row.set_budget(rope_threshold)
            if own := [row for row in own if row.generation.is_open]:
                _round(request, own, decode)
        return generations

    if not is_data_parallel():
        return in_rounds(rows)
    found = distributed.map_sharded("generating", rows, lambda own: [*map(asdict, in_rounds(own))])
    return [Generation(**fields) for fields in found]


@dataclass(frozen=True)
class _Row:
    prompt: Sequence[int]
    generation: Generation
    first_budget: int
    limit: TokenLimit | None
    rng: random.Random

    def set_budget(self, rope_threshold: int) -> None:
        """Sets the budget of the next round. It ends where the rotary scaling changes, which voids the cache."""
        tokens, budget = self.generation.tokens, self.first_budget
        if self.limit and len(tokens) >= budget > 0:
            budget = min(self.limit(self.generation), _GROWTH * len(tokens))
        is_short = len(self.prompt) + len(tokens) <= rope_threshold
        self.generation.budget = min(budget, rope_threshold + 1 - len(self.prompt)) if is_short else budget

    def check_limit(self) -> None:
        """Often enough that no generation runs past it."""
        beyond = len(self.generation.tokens) - self.first_budget
        if self.limit and beyond > 0 and not beyond % min(self.first_budget, _TOKENS_BETWEEN_CHECKS):
            self.generation.budget = min(self.generation.budget, self.limit(self.generation))


def _round(request: GenerationRequest, rows: Sequence[_Row], decode: Decode) -> None:
    row_of, stops, until = {id(row.generation): row for row in rows}, request.stops, request.until
    with progress.task("generating", sum(row.generation.remaining for row in rows), logged=False) as advance:

        def choose(logits: torch.Tensor, generations: Sequence[Generation]) -> None:
            # A finished row must consume no random number.
            own = [index for index, generation in enumerate(generations) if generation.is_open]
            scores = (logits if len(own) == len(generations) else logits[own]).float().log_softmax(-1)
            tokens = sample_tokens(scores, request.sampling, [row_of[id(generations[index])].rng for index in own])
            log_probs = scores.gather(-1, tokens[:, None])[:, 0]
            for index, token, log_prob in zip(own, tokens.tolist(), log_probs.tolist(), strict=True):
                generation, remaining = generations[index], generations[index].remaining
                generation.log_probs.append(log_prob)
                generation.tokens += [] if token in stops else [token]
                generation.stop = token if token in stops else None
                generation.finished = token in stops or bool(until and until(generation.tokens))
                row_of[id(generation)].check_limit()
                advance(remaining - generation.remaining if generation.is_open else remaining)

        decode([[*row.prompt, *row.generation.tokens] for row in rows], [row.generation for row in rows], choose)
