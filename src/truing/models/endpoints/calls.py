"""From a request to an answer in the ledger, whatever goes wrong on the way."""

import threading
from collections import Counter
from dataclasses import asdict, replace

from truing.core.evidence import SERVER_FAILED
from truing.core.findings import Usage
from truing.core.ledger import Ledger
from truing.models.endpoints.answers import FILTERED, Answer
from truing.models.endpoints.connection import Connection
from truing.models.endpoints.dialects import Dialect, Request
from truing.models.endpoints.failures import Cause, Failure

GREETING = (("user", "Reply with the word OK."),)
STARTS_IN_REASONING = "Its replies start inside a block of reasoning, so one that never closes it holds no answer."
_REASONS = "It reasons before it answers."
_DROPS_TEXT = (
    "It counted fewer tokens than a long prompt has words, so it may have dropped turns. Give it a longer context."
)
_OF_ONE_PROMPT = (Cause.TOO_LONG, Cause.REFUSED, Cause.BROKEN)
_BYTES_PER_TOKEN = 4
_FEWEST_TELLING_WORDS = 500


class Caller:
    def __init__(
        self, address: str, connection: Connection, dialect: Dialect, ledger: Ledger, reasoning_tokens: int
    ) -> None:
        self.connection = connection
        self._address = address
        self._dialect = dialect
        self._ledger = ledger
        self._reasoning_tokens = reasoning_tokens

    def answer(self, request: Request, ended: threading.Event) -> Answer:
        if (kept := self._ledger.answer(request)) is not None:
            return Answer(**kept)
        try:
            return self._answer_or_excuse(request, ended)
        except Failure as failure:
            raise self.connection.stopped(failure) from None

    def _answer_or_excuse(self, request: Request, ended: threading.Event) -> Answer:
        """A server may fail on one prompt alone. That item is then unscored, since it would block the run for good."""
        try:
            return self._paid(request, ended)
        except Failure as failure:
            if failure.cause not in _OF_ONE_PROMPT or request.turns == GREETING:
                raise
            greeting = replace(request, turns=GREETING)
            if not (failure.cause == Cause.TOO_LONG and self._ledger.has(greeting)):
                self._paid(greeting, ended)  # Fails if the server does on every prompt.
            if failure.cause != Cause.BROKEN:
                return self._excuse(failure)
        try:  # The server may have come back only just now.
            return self._paid(request, ended)
        except Failure as failure:
            if failure.cause not in _OF_ONE_PROMPT:
                raise
            return self._excuse(failure)

    def _excuse(self, failure: Failure) -> Answer:
        if failure.cause == Cause.TOO_LONG:
            return Answer(withheld="the prompt and its reply do not fit the server's context")
        return Answer(withheld=f"{SERVER_FAILED} ({self.connection.quoted(failure)})")

    def _paid(self, request: Request, ended: threading.Event) -> Answer:
        # Only a model that reasons gets the room, or a judge's need for it would lengthen the subject's replies.
        room = self._reasoning_tokens if _REASONS in self._ledger.notes(self._address) else 0
        tally: Counter[str] = Counter()
        with self._ledger.call() as record:
            answer = self._sent(request, room, ended, tally)
            lacked_room = answer.cut_off and answer.has_reasoned and room < self._reasoning_tokens
            record(request, None if lacked_room else asdict(answer), self._usage(request, answer, tally))
        return self._paid(request, ended) if lacked_room else answer

    def _sent(self, request: Request, room: int, ended: threading.Event, tally: Counter[str]) -> Answer:
        refused = self._dialect.refused
        while True:
            body = self._dialect.body(request, room, refused)
            try:
                answer = self.connection.ask(body, ended, lambda: tally.update(retries=1))
            except Failure as failure:
                if failure.cause == Cause.FILTERED:
                    return Answer(withheld=FILTERED)
                part = self._dialect.blamed(failure, body) if failure.cause in (Cause.REFUSED, Cause.BROKEN) else None
                if part is None:
                    raise
                refused |= {part}
            else:  # Only now, since an error may name a field by quoting a prompt that holds the word.
                self._dialect.refused |= refused
                return answer

    def _usage(self, request: Request, answer: Answer, tally: Counter[str]) -> Usage:
        sent = " ".join(content for _, content in request.turns)
        words = len(sent.split())
        signs = {
            _REASONS: answer.has_reasoned,
            STARTS_IN_REASONING: answer.only_closes_reasoning,
            _DROPS_TEXT: words >= _FEWEST_TELLING_WORDS and (answer.prompt_tokens or words) < words,
            f"It answered as {answer.model:.200}.": answer.model not in ("", self._dialect.model),
        }
        notes = [*self._dialect.notes, *(note for note, is_seen in signs.items() if is_seen)]
        written = answer.reply_tokens
        is_counted = answer.prompt_tokens is not None and written is not None
        return Usage(
            endpoint=self._address,
            calls=1,
            retries=tally["retries"],
            prompt_tokens=answer.prompt_tokens or rough_tokens(sent),
            reply_tokens=written or rough_tokens(answer.reasoning + answer.content),
            reasoning_tokens=answer.reasoning_tokens,
            uncounted_calls=not is_counted,
            notes=[note for note in notes if note not in self._ledger.notes(self._address)],
        )


def rough_tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN)
