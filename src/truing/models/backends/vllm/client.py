"""vLLM's routes and the parts of their answers that are read."""

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from truing.core.call_log import CallLog
from truing.core.findings import Usage
from truing.models.backends.openai.addresses import Address
from truing.models.backends.openai.client import Connection
from truing.models.backends.openai.errors import Cause, Failure

M = TypeVar("M", bound=BaseModel)


class Tokenized(BaseModel):
    tokens: list[int]
    max_model_len: int


class Detokenized(BaseModel):
    prompt: str


class Candidate(BaseModel):
    logprob: float
    rank: int


class Choice(BaseModel):
    text: str = ""
    finish_reason: str | None = None
    prompt_logprobs: list[dict[int, Candidate] | None] | None = None
    """For each token of the prompt but the first: that token, and the likeliest ones in its place."""


class _Counts(BaseModel):
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    model: str = ""
    usage: _Counts | None = None


class Client:
    def __init__(self, server: Address, model: str, connection: Connection, call_log: CallLog) -> None:
        self.connection, self._call_log = connection, call_log
        self._model, self._address, self._root = model, f"{server.url}#{model}", server.url.removesuffix("/v1")

    def context(self) -> int | None:
        """None unless the server tokenizes and scores a word. Nothing is retried, since most servers cannot."""
        try:
            body = {"model": self._model, "prompt": "Hello there"}
            found = self.connection.post_once(f"{self._root}/tokenize", body, partial(_parse, Tokenized))
        except Failure:
            return None
        try:
            scores = self.complete(found.tokens, threading.Event(), max_tokens=1, prompt_logprobs=1).prompt_logprobs
        except Failure as failure:
            if failure.cause not in (Cause.REFUSED, Cause.ADDRESS):
                raise self.connection.stopped(failure) from None
            return None
        return found.max_model_len if scores else None

    def tokenize(self, **fields: Any) -> list[int]:
        return self._post(f"{self._root}/tokenize", Tokenized, fields).tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._post(f"{self._root}/detokenize", Detokenized, {"tokens": tokens}).prompt

    def complete(self, prompt: Sequence[int], cancelled: threading.Event, **fields: Any) -> Choice:
        """It counts toward the run's caps. Its answer is not kept in the call log: the evidence has what is needed."""
        body, retries = {"model": self._model, "prompt": prompt, "temperature": 0, **fields}, Counter[str]()
        with self._call_log.call() as record:
            found = self.connection.post(
                "/completions", body, partial(_parse, _Completion), cancelled, lambda: retries.update(retries=1)
            )
            written = (found.usage and found.usage.completion_tokens) or 1
            counts = {"prompt_tokens": len(prompt), "reply_tokens": written, "retries": retries.total()}
            record(body, None, Usage.model_validate({"endpoint": self._address, "calls": 1} | counts), found.model)
        return found.choices[0]

    def _post(self, route: str, answer: type[M], fields: dict[str, Any]) -> M:
        body = {"model": self._model, **fields}
        return self.connection.post(route, body, partial(_parse, answer), threading.Event())


def _parse(answer: type[M], body: str) -> M:
    try:
        return answer.model_validate_json(body)
    except ValidationError:
        raise Failure(Cause.BROKEN, "its answer does not follow vLLM's protocol") from None
