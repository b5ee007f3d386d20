"""A model behind an endpoint, as a subject or a helper. Opening one makes no call."""

import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, TypeVar

from truing.core import distributed, progress
from truing.core.call_log import CallLog, ModelChanged
from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work
from truing.data.prompts import Prompt
from truing.data.tool_calls import ToolCall
from truing.models.backends.openai import spot_checks
from truing.models.backends.openai.addresses import Address, Key, key_for, origin_of
from truing.models.backends.openai.calls import HEALTH_CHECK_TURNS, Caller, rough_tokens
from truing.models.backends.openai.client import Connection
from truing.models.backends.openai.requests import Dialect, Request
from truing.models.backends.openai.thread_pool import in_parallel
from truing.models.backends.vllm.client import Client
from truing.models.endpoints.settings import EndpointKind
from truing.models.text.replies import Reply, Sampling

R = TypeVar("R")

# A batch waits for its slowest call. Each answer is kept as it comes, so a large batch risks nothing.
_ROUNDS_PER_BATCH = 32
_HEALTH_CHECK_TOKENS = 16
_GREEDY = {"temperature": 0, "top_p": 1, "seed": 0}
_SECONDS_PER_CALL, _TOKENS_PER_SECOND = 0.5, 50


class ChatService:
    """What holds for any model that is reached by messages alone."""

    kind = "model"
    capabilities = frozenset({Capability.GENERATE})
    is_chat = True
    is_scoring = False

    def prompt_tokens(self, prompt: Prompt) -> int:
        """An estimate. Only the server knows its tokenizer and its context."""
        if any(turn.images for turn in prompt.messages):
            raise InputError(f"{prompt.place} has an image, and an endpoint is sent text only. Give local weights.")
        return sum(rough_tokens(turn.text) for turn in prompt.messages) + rough_tokens(prompt.messages[-1].tools)

    def preamble(self, prompt: Prompt) -> str:
        return "\n".join(turn.content for turn in prompt.messages if turn.role == "system")


class Endpoint(ChatService):
    def __init__(self, server: Address, name: str, settings: EndpointKind, call_log: CallLog) -> None:
        self.name = name
        self.address = f"{server.url}#{name}"
        self.batch_size = _ROUNDS_PER_BATCH * settings.concurrency
        self._server = server
        self._settings = settings
        self._call_log = call_log
        self._dialect = Dialect(name, settings.extra_body or {})
        self._caller: Caller | None = None
        call_log.register(server.origin, calls=settings.max_calls, tokens=settings.max_total_tokens)

    def __repr__(self) -> str:
        return f"<endpoint {self.address}>"

    def joined(self, call_log: CallLog) -> "Endpoint":
        return Endpoint(self._server, self.name, self._settings, call_log)

    def offering(self, wanted: Set[Capability]) -> Any:
        return self._scoring or self if Capability.SCORE in wanted else self

    def health_check(self) -> None:
        request = Request(self.fingerprint(), HEALTH_CHECK_TURNS, _HEALTH_CHECK_TOKENS, _GREEDY)
        if not self._call_log.has(request):
            in_parallel(self._connect().answer, [request], 1, lambda _: None)

    def spot_check(self) -> None:
        stored = [one for one in map(Request.of, self._call_log.requests(self.address)) if self._is_cached(one)]
        if not (requests := spot_checks.choose_requests(stored)):
            return
        caller = self._connect()
        self._call_log.require_budget(len(requests))
        progress.say(f"Checking that {self.address} is still the same model, on {len(requests)} of its answers")
        cached = [answer for request in requests if (answer := caller.cached(request))]
        if differing := spot_checks.count_changed(cached, lambda: self._call_all(caller.repeat, requests)):
            raise ModelChanged(
                f"{self.address} now gives other replies to {differing} of {len(cached)} prompts asked again."
            )

    def reply(self, prompts: Sequence[Prompt], max_tokens: int, sampling: Sampling | None = None) -> list[Reply]:
        """The first process makes all calls, so that none is paid for twice and the caps hold for the whole run."""
        if distributed.group():
            replies = distributed.on_main_process(
                "calling", lambda: [*map(asdict, self.reply(prompts, max_tokens, sampling))]
            )
            return [replace(Reply(**one), calls=tuple(ToolCall(**call) for call in one["calls"])) for one in replies]
        if distributed.rank():
            raise distributed.MainProcessOnly
        requests = {prompt.id: self._request(prompt, max_tokens, sampling) for prompt in prompts}
        caller = self._connect()
        answers = dict(zip(requests, self._call_all(caller.answer, [*requests.values()]), strict=True))
        if suspect := caller.budget.worth_probing(answers):
            self._call_all(caller.probe, [requests[suspect]])
        again = [id for id, answer in answers.items() if caller.budget.would_help(answer)]
        answers |= zip(again, self._call_all(caller.answer, [requests[id] for id in again]), strict=True)
        return [
            answers[prompt.id].as_reply(starts_in_reasoning=caller.budget.starts_in_reasoning) for prompt in prompts
        ]

    def fingerprint(self) -> str:
        """Of the address and the request. The weights behind them can change unseen."""
        return fingerprint([self.address, self._settings.extra_body or {}, self._settings.reasoning_tokens or 0])

    def describe(self) -> dict[str, Any]:
        extra = sorted(self._settings.extra_body or ())  # Its values stay out: a gateway may take a key there.
        facts = {"extra_body": extra, "reasoning_tokens": self._settings.reasoning_tokens}
        return {"format": "endpoint", "url": self._server.url} | {name: fact for name, fact in facts.items() if fact}

    def seconds(self, work: Work) -> float:
        in_turn = work.replies * _SECONDS_PER_CALL + work.written_tokens / _TOKENS_PER_SECOND
        return in_turn / self._settings.concurrency

    def release(self) -> None:
        if self._caller:
            self._caller.connection.close()
            self._caller = None

    @cached_property
    def _scoring(self) -> Any:
        """It is asked before the run's helpers are open, and the choice of key depends on their servers too."""
        helpers = filter(None, (origin_of(name.partition("#")[0]) for name in self._call_log.helpers))
        key = key_for(self._server, {*self._call_log.servers, *helpers})
        client = Client(self._server, self.name, self._connection(key), self._call_log)
        if (context := client.context()) is None:
            client.connection.close()
            return None
        from truing.models.endpoints.scoring import ScoringEndpoint  # It brings in torch, which replies do not need.

        self.is_scoring = True
        return ScoringEndpoint(self, client, context, self._settings.concurrency)

    def _connection(self, key: Key | None) -> Connection:
        timeout, retries = self._settings.timeout, self._settings.retries
        return Connection(self._server, self.name, key, self._call_log, timeout=timeout, retries=retries)

    def _call_all(self, call: Callable[[Request, threading.Event], R], requests: Sequence[Request]) -> list[R]:
        with progress.task(f"calling {self.name}", len(requests), logged=False) as advance:
            return in_parallel(call, requests, self._settings.concurrency, advance)

    def _is_cached(self, request: Request) -> bool:
        return request.endpoint == self.fingerprint() and self._connect().cached(request) is not None

    def _connect(self) -> Caller:
        """The key is chosen this late because it depends on the run's other servers."""
        if self._caller is None:
            settings, connection = self._settings, self._connection(key_for(self._server, self._call_log.servers))
            self._caller = Caller(self.address, connection, self._dialect, self._call_log, settings.reasoning_tokens)
        return self._caller

    def _request(self, prompt: Prompt, max_tokens: int, sampling: Sampling | None) -> Request:
        if prompt.messages[-1].role == "assistant":
            raise InputError(f"{prompt.place or 'A prompt'} ends with an opening, and no endpoint can be held to one.")
        return Request.for_turns(self.fingerprint(), prompt.messages, max_tokens, sampling_fields(prompt, sampling))


def sampling_fields(prompt: Prompt, sampling: Sampling | None) -> dict[str, Any]:
    """Those that any provider takes. All are sent, since servers fill the gaps with defaults of their own."""
    if not (sampling and sampling.temperature):
        return dict(_GREEDY)
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "seed": sampling.seed_for(prompt) % 2**31}
    return fields | ({"top_k": sampling.top_k} if sampling.top_k else {})


def open_endpoint(settings: EndpointKind, target: str) -> Endpoint:
    url, _, name = target.partition("#")
    server, name, given = Address.parse(url), name.strip(), (settings.model or "").strip()
    if name and given and name != given:
        raise InputError(f"{server.url} is given two models, {name!r} and --model {given!r}. Keep one.")
    if not (name or given):
        raise InputError(f"Name the model at {server.url}: write {server.url}#NAME or, for the subject, --model NAME.")
    return Endpoint(server, name or given, settings, CallLog())
