"""What is known of one model's outputs, so that none is computed twice."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import takewhile
from typing import Any, TypeVar

from truing.core.cache import Cache
from truing.models.backends.protocols import Continuation, Generation, TokenScores
from truing.models.text.tokenization import Tokens

Result = TypeVar("Result", Generation, TokenScores)

_LIKELY_TO_HOLD = math.log(0.5)


class Memo:
    """It holds only while the model's weights and hooks stay as they are. By itself it keeps nothing on disk."""

    def __init__(self, cache: Cache | None = None, original: "Memo | None" = None) -> None:
        self.cache, self._original = cache, original
        self.was_asked = False
        self.on_hidden_states: Callable[[Sequence[int], Generation], None] | None = None
        """Gets each prompt whose greedy reply was generated with all of its last hidden states."""
        self._greedy: dict[tuple[int, ...], Continuation] = {}

    def cached(
        self, kind: type[Result], requests: Sequence[Any], compute: Callable[[list[int]], list[Result]]
    ) -> list[Result]:
        """`compute` gets the positions of the requests that the cache cannot answer, if there are any."""
        self.was_asked = True
        stored = [self.cache and self.cache.get([kind.__name__, request]) for request in requests]
        found = {at: kind(**json.loads(entry)) for at, entry in enumerate(stored) if entry}
        if missing := [at for at in range(len(requests)) if at not in found]:
            found |= zip(missing, compute(missing), strict=True)
        if self.cache:
            for at in missing:
                self.cache.put([kind.__name__, requests[at]], json.dumps(asdict(found[at])).encode())
        return [found[at] for at in range(len(requests))]

    def greedy(self, prompt: Sequence[int]) -> Continuation:
        """How greedy decoding goes on from the prompt, as far as that is known."""
        return self._greedy.get(tuple(prompt), ())

    def draft(self, prompt: Sequence[int]) -> Tokens | None:
        """The original's reply, if it is worth verifying. Reading a reply costs less than writing it."""
        reply = self._original.greedy(prompt) if self._original and tuple(prompt) not in self._greedy else ()
        is_confident = bool(reply) and all(log_prob > _LIKELY_TO_HOLD for _, log_prob in reply)
        return Tokens.joined(prompt, [token for token, _ in reply]) if is_confident else None

    def note_generation(self, prompt: Sequence[int], generation: Generation) -> None:
        self._note(prompt, [*zip(generation.written, generation.log_probs, strict=True)])

    def take_hidden_states(self, prompt: Sequence[int], generation: Generation) -> None:
        """They are large, and so are passed on and not kept."""
        if self.on_hidden_states and len(generation.hidden) == len(generation.log_probs) > 0:
            self.on_hidden_states(prompt, generation)
        generation.hidden = []

    def note_scores(self, sequence: Tokens, scores: TokenScores) -> None:
        """Up to the first token that is not the model's own choice, a reply that it has read is what it would write."""
        start = sequence.scored[0]
        read = zip(sequence.ids[start:], scores.log_probs, scores.is_first, strict=True)
        self._note(sequence.ids[:start], [one[:2] for one in takewhile(lambda one: one[2], read)])

    def _note(self, prompt: Sequence[int], continuation: Continuation) -> None:
        self._greedy[tuple(prompt)] = max(self.greedy(prompt), continuation, key=len)
