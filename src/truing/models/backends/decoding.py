"""Choosing each next token, with budgets, stop tokens and seeds. A backend only supplies the logits."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import median_low

import torch

from truing.core import distributed, progress
from truing.models.backends.protocols import Continuation, Generation, GenerationRequest, TokenLimit
from truing.models.backends.sampling import sample_tokens
from truing.models.nn.data_parallel import is_data_parallel

_GROWTH = 4  # Each round prefills the reply again, so its budget grows in few steps.
_TOKENS_BETWEEN_CHECKS = 16

Choose = Callable[[torch.Tensor, Sequence[Generation]], None]
"""Adds a token to each open generation, from its row of logits."""
Decode = Callable[[Sequence[Sequence[int]], Sequence[Generation], Choose], None]
"""Reads the prompts, and calls `Choose` until none of their generations is open."""


def generate(
    request: GenerationRequest, decode: Decode, *, rope_threshold: int = 0, pads: bool = False
) -> list[Generation]:
    """`rope_threshold` is the length beyond which the rotary scaling changes, if it does.

    `pads` says that the backend pads each row to the longest.
    """
    size = len(request.prompts)
    limits: Sequence[TokenLimit | None] = [*request.limits] or [None] * size
    seeds = request.seeds if request.sampling else [0] * size
    rows = [
        _Row(prompt, Generation(budget), budget, limit, random.Random(seed))
        for prompt, budget, limit, seed in zip(request.prompts, request.budgets, limits, seeds, strict=True)
    ]
    if request.known and not rope_threshold:  # They may have been read under the other scaling.
        for row, known in zip(rows, request.known, strict=True):
            row.replay(known, request)
        if pads:
            _even_out([row for row in rows if row.generation.is_open])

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

    def add(self, token: int, log_prob: float, request: GenerationRequest) -> None:
        generation, is_stop = self.generation, token in request.stops
        generation.log_probs.append(log_prob)
        generation.tokens += [] if is_stop else [token]
        generation.stop = token if is_stop else None
        generation.finished = is_stop or bool(request.until and request.until(generation.tokens))
        self._check_limit()

    def replay(self, known: Continuation, request: GenerationRequest) -> None:
        for token, log_prob in known:
            if not self.generation.is_open:
                return
            self.add(token, log_prob, request)
            if not (self.generation.is_open or self.generation.finished):
                self.set_budget(0)

    def _check_limit(self) -> None:
        """Often enough that no generation runs past it."""
        beyond = len(self.generation.tokens) - self.first_budget
        if self.limit and beyond > 0 and not beyond % min(self.first_budget, _TOKENS_BETWEEN_CHECKS):
            self.generation.budget = min(self.generation.budget, self.limit(self.generation))


def _even_out(rows: Sequence[_Row]) -> None:
    """A few rows that are far ahead would lengthen all the others, which costs more than writing their tokens anew."""
    if rows:
        typical = median_low(len(row.prompt) + len(row.generation.tokens) for row in rows)
        longest = max(typical, *(len(row.prompt) for row in rows))
        for row in rows:
            kept = longest - len(row.prompt)
            del row.generation.tokens[kept:], row.generation.log_probs[kept:]


def _round(request: GenerationRequest, rows: Sequence[_Row], decode: Decode) -> None:
    row_of = {id(row.generation): row for row in rows}
    with progress.task("generating", sum(row.generation.remaining for row in rows), logged=False) as advance:

        def choose(logits: torch.Tensor, generations: Sequence[Generation]) -> None:
            # A finished row must consume no random number.
            own = [index for index, generation in enumerate(generations) if generation.is_open]
            scores = (logits if len(own) == len(generations) else logits[own]).float().log_softmax(-1)
            tokens = sample_tokens(scores, request.sampling, [row_of[id(generations[index])].rng for index in own])
            log_probs = scores.gather(-1, tokens[:, None])[:, 0]
            for index, token, log_prob in zip(own, tokens.tolist(), log_probs.tolist(), strict=True):
                generation, remaining = generations[index], generations[index].remaining
                row_of[id(generation)].add(token, log_prob, request)
                advance(remaining - generation.remaining if generation.is_open else remaining)

        decode([[*row.prompt, *row.generation.tokens] for row in rows], [row.generation for row in rows], choose)
