"""The engine of a model on a server that scores given tokens."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from truing.core import distributed, progress
from truing.core.call_log import RunStopped
from truing.core.subjects import Subject, Work
from truing.data import samples
from truing.models.backends.openai.errors import Failure
from truing.models.backends.openai.thread_pool import in_parallel
from truing.models.backends.protocols import Generation, GenerationRequest, LanguageEngine, TokenScores
from truing.models.backends.vllm.client import Client
from truing.models.backends.vllm.tokenizer import ServerTokenizer
from truing.models.ref import LiveSource, ModelRef
from truing.models.text.tokenization import Tokens


class ServerEngine(LanguageEngine):
    name = "server"
    is_loaded = True
    stops_at_end_of_turn = True

    def __init__(self, endpoint: Subject, client: Client, context: int, concurrency: int) -> None:
        self._endpoint, self._client, self._concurrency = endpoint, client, concurrency
        self.ref, self.tokenizer = ModelRef(LiveSource(endpoint.fingerprint)), ServerTokenizer(client)
        self.context = context - 1  # It must be left a token to write.

    @cached_property
    def vocabulary_size(self) -> int:
        """A lower bound, since the server does not tell."""
        return max(self.tokenizer.encode(samples.PROMPTS.read_text(encoding="utf-8")[:4000])) + 1

    def load(self) -> None:
        """The weights are the server's."""

    def release(self) -> None:
        self._endpoint.release()

    def describe(self) -> dict[str, Any]:
        return self._endpoint.describe()

    def seconds(self, work: Work) -> float:
        return self._endpoint.seconds(work)

    def end_tokens(self) -> Sequence[int]:
        """None are needed: the server stops by itself."""
        return ()

    def generate(self, request: GenerationRequest) -> list[Generation]:
        """Greedy continuations. Replies, and so all sampling, go through the chat route."""

        def call(row: tuple[Sequence[int], int], cancelled: threading.Event) -> tuple[list[int], bool]:
            choice = self._client.complete(row[0], cancelled, max_tokens=max(1, row[1]))
            return self.tokenizer.encode(choice.text, add_special_tokens=False), choice.finish_reason != "length"

        found = self._call_all(call, [*zip(request.prompts, request.budgets, strict=True)])
        return [Generation(budget, *written) for budget, written in zip(request.budgets, found, strict=True)]

    def score(self, sequences: Sequence[Tokens], *, spread: bool = False) -> list[TokenScores]:
        def call(sequence: Tokens, cancelled: threading.Event) -> tuple[list[float], list[bool]]:
            if not sequence.scored:
                return [], []
            prompt = sequence.ids[: sequence.scored[-1] + 1]
            given = self._client.complete(prompt, cancelled, max_tokens=1, prompt_logprobs=1).prompt_logprobs or []
            found = [(given[at] or {}).get(prompt[at]) for at in sequence.scored if len(given) == len(prompt)]
            if len(known := [one for one in found if one]) < len(sequence.scored):
                raise RunStopped(
                    f"The server of {self._endpoint.name} left out log-probabilities of the tokens that it was sent. "
                    "Check that it does not truncate prompts, and read its log."
                )
            return [one.logprob for one in known], [one.rank == 1 for one in known]

        return [TokenScores(*found) for found in self._call_all(call, sequences)]

    def _call_all(self, call: Callable[[Any, threading.Event], Any], items: Sequence[Any]) -> list[Any]:
        """The first process makes all calls, as for replies."""
        if distributed.group():
            return distributed.on_main_process("scoring", lambda: self._call_all(call, items))
        if distributed.rank():
            raise distributed.MainProcessOnly
        try:
            with progress.task(f"calling {self._endpoint.name}", len(items), logged=False) as advance:
                return in_parallel(call, items, self._concurrency, advance)
        except Failure as failure:
            raise self._client.connection.stopped(failure) from None
