"""Getting a request's answer: from the call log or the server, adapting the request to what it rejects."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from truing.core.call_log import CallLog
from truing.core.evidence import SERVER_FAILED
from truing.core.findings import Usage
from truing.models.backends.openai.client import Connection
from truing.models.backends.openai.errors import Cause, Failure
from truing.models.backends.openai.reasoning_budget import REASONS, STARTS_IN_REASONING, ReasoningBudget, halve_budget
from truing.models.backends.openai.requests import Dialect, Request
from truing.models.backends.openai.responses import FILTERED, Answer
from truing.models.settings import REASONING_TOKENS

HEALTH_CHECK_TURNS = (("user", "Reply with the word OK."),)
_DROPPED = "the server seems to have dropped a part of the prompt; give it a longer context"
_DROPS_TEXT = (
    "It counted fewer tokens than a long prompt has words, so it may have dropped turns. Give it a longer context."
)
_PROMPT_SPECIFIC_CAUSES = (Cause.TOO_LONG, Cause.REFUSED, Cause.BROKEN)
_BYTES_PER_TOKEN = 4
_MIN_WORDS_TO_DETECT_TRUNCATION = 500


class Caller:
    def __init__(
        self, address: str, connection: Connection, dialect: Dialect, call_log: CallLog, reasoning_tokens: int | None
    ) -> None:
        self.connection = connection
        self._address = address
        self._dialect = dialect
        self._call_log = call_log
        self.budget = ReasoningBudget(reasoning_tokens, call_log.notes(address))

    def answer(self, request: Request, cancelled: threading.Event) -> Answer:
        return self.cached(request) or self._ask(request, cancelled)

    def cached(self, request: Request) -> Answer | None:
        """The logged answer, unless it was cut off before the model was known to reason."""
        fields = self._call_log.answer(request)
        return None if fields is None or self.budget.would_help(answer := Answer(**fields)) else answer

    def repeat(self, request: Request, cancelled: threading.Event) -> Answer:
        """Asks again, and leaves the cached answer as it is."""
        return self._ask(request, cancelled, ["spot check", request])

    def probe(self, request: Request, cancelled: threading.Event) -> None:
        """Lets one reply of the run go on to its end, which shows whether it began in a block of reasoning."""
        if not self._call_log.has(entry := ["probe", request.endpoint]):
            self._ask(request, cancelled, entry, max(self.budget.size, REASONING_TOKENS))

    def _ask(
        self, request: Request, cancelled: threading.Event, entry: Any = None, budget: int | None = None
    ) -> Answer:
        try:
            return self._answer_or_withhold(
                request, cancelled, partial(self._call_and_log, request, cancelled, entry, budget)
            )
        except Failure as failure:
            raise self.connection.stopped(failure) from None

    def _answer_or_withhold(self, request: Request, cancelled: threading.Event, ask: Callable[[], Answer]) -> Answer:
        """A server may fail on one prompt alone. That item is then unscored, since it would block the run for good."""
        try:
            return ask()
        except Failure as failure:
            if failure.cause not in _PROMPT_SPECIFIC_CAUSES or request.turns == HEALTH_CHECK_TURNS:
                raise
            health_check = replace(request, turns=HEALTH_CHECK_TURNS, tools="")
            if not (failure.cause == Cause.TOO_LONG and self._call_log.has(health_check)):
                self._call_and_log(health_check, cancelled)  # Fails if the server does on every prompt.
            if failure.cause != Cause.BROKEN:
                return self._withhold(failure)
        try:  # The server may have come back only just now.
            return ask()
        except Failure as failure:
            if failure.cause not in _PROMPT_SPECIFIC_CAUSES:
                raise
            return self._withhold(failure)

    def _withhold(self, failure: Failure) -> Answer:
        if failure.cause == Cause.TOO_LONG:
            return Answer(withheld="the prompt and its reply do not fit the server's context")
        return Answer(withheld=f"{SERVER_FAILED} ({self.connection.quoted(failure)})")

    def _call_and_log(
        self, request: Request, cancelled: threading.Event, entry: Any = None, budget: int | None = None
    ) -> Answer:
        """With an `entry`, the call is counted under that, and its answer is not kept."""
        budget = self.budget.granted if budget is None else budget
        counts: Counter[str] = Counter()
        with self._call_log.call() as record:
            answer = self._send(request, budget, cancelled, counts)
            answer = replace(
                answer,
                had_room=bool(budget),
                hides_reasoning=not budget and answer.falls_short_of(request.max_tokens),
                withheld=answer.withheld or (_DROPPED if _has_dropped_text(request, answer) else None),
            )
            lacked_budget = self.budget.would_help(answer)
            cached = None if lacked_budget or entry else asdict(answer)
            record(entry or request, cached, self._usage(request, answer, counts), answer.model)
        return self._call_and_log(request, cancelled, entry, self.budget.size) if lacked_budget else answer

    def _send(self, request: Request, budget: int, cancelled: threading.Event, counts: Counter[str]) -> Answer:
        refused = self._dialect.refused
        while True:
            body = self._dialect.body(request, budget, refused)
            try:
                answer = self.connection.ask(body, cancelled, lambda: counts.update(retries=1))
            except Failure as failure:
                if failure.cause == Cause.FILTERED:
                    return Answer(withheld=FILTERED)
                if failure.cause == Cause.USED_UP:
                    return Answer(cut_off=True, reply_tokens=request.max_tokens + budget)
                if failure.cause not in _PROMPT_SPECIFIC_CAUSES:
                    raise
                is_of_length = failure.cause == Cause.TOO_LONG or failure.names(r"max_\w*tokens")
                parts = frozenset[str]() if failure.cause == Cause.TOO_LONG else self._dialect.blamed(failure, body)
                if budget and is_of_length and "max_tokens" not in parts:
                    budget = halve_budget(budget)
                elif parts:
                    refused |= parts
                else:
                    raise
            else:  # Only now, since an error may name a field by quoting a prompt that holds the word.
                self._dialect.refused |= refused
                return answer

    def _usage(self, request: Request, answer: Answer, counts: Counter[str]) -> Usage:
        sent = " ".join(part for _, *parts in request.turns for part in parts) + request.tools
        signs = {
            REASONS: answer.has_reasoned or answer.only_closes_reasoning,
            STARTS_IN_REASONING: answer.only_closes_reasoning,
            _DROPS_TEXT: answer.withheld == _DROPPED,
            f"It answered as {answer.model:.200}.": answer.model not in ("", self._dialect.model),
        }
        notes = [*self._dialect.notes(request), *(note for note, is_seen in signs.items() if is_seen)]
        written = answer.reply_tokens
        is_counted = answer.prompt_tokens is not None and written is not None
        return Usage(
            endpoint=self._address,
            calls=1,
            retries=counts["retries"],
            prompt_tokens=answer.prompt_tokens or rough_tokens(sent),
            reply_tokens=written or rough_tokens(answer.reasoning + answer.content),
            reasoning_tokens=answer.reasoning_tokens,
            uncounted_calls=not is_counted,
            notes=[note for note in notes if note not in self._call_log.notes(self._address)],
        )


def _has_dropped_text(request: Request, answer: Answer) -> bool:
    """Ollama drops what overflows its context, and says nothing. The reply is then to another prompt."""
    words = sum(len(content.split()) for _, content, *_ in request.turns)
    return words >= _MIN_WORDS_TO_DETECT_TRUNCATION and (answer.prompt_tokens or words) < words


def rough_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)
