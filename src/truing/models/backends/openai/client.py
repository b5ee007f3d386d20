"""The connection to one server, through the openai client: retries, backoff and error messages."""

import json
import random
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import openai

from truing.core import progress
from truing.core.call_log import CallLog, RunStopped
from truing.core.errors import first_line, suggest
from truing.core.wording import some
from truing.models.backends.openai.addresses import Address, Key
from truing.models.backends.openai.error_redaction import without_echo
from truing.models.backends.openai.errors import TRANSIENT, Cause, Failure
from truing.models.backends.openai.responses import Answer

R = TypeVar("R")

FIRST_WAIT = 0.5
_MAX_BACKOFF = 30.0
_MAX_RETRY_AFTER = 120.0
_CONNECT_SECONDS = 10.0
# A server that was never there is hardly restarting.
_RETRIES_TO_FIRST_CONTACT = 2
_RETRIES_WHEN_DOWN = 5
_MAX_MODELS_NAMED = 12
# The client adds whatever the environment holds for OpenAI: an organisation, a project, custom headers.
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}


class Cancelled(Exception):
    """Another call has ended the batch."""


class Connection:
    def __init__(
        self, address: Address, model: str, key: Key | None, call_log: CallLog, *, timeout: float, retries: int
    ) -> None:
        self._call_log = call_log
        self._address = address
        self._model = model
        self._key = key
        self._timeout = timeout
        self._retries = retries
        self._answered = 0
        self._paused_until = 0.0
        self._mentioned: set[Cause] = set()
        transport = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not address.is_loopback, event_hooks={"request": [self._authorize]}
        )
        self._client = openai.OpenAI(
            base_url=address.url,
            api_key="set by _authorize",
            max_retries=0,  # Its own retries would wait out a spent quota, and tell the other threads nothing.
            timeout=openai.Timeout(timeout, connect=_CONNECT_SECONDS),
            http_client=transport,
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, body: Mapping[str, Any], cancelled: threading.Event, on_retry: Callable[[], None]) -> Answer:
        read = partial(Answer.read, cleaned=self._without_key)
        return self.post("/chat/completions", body, read, cancelled, on_retry)

    def post(
        self,
        route: str,
        body: Mapping[str, Any],
        read: Callable[[str], R],
        cancelled: threading.Event,
        on_retry: Callable[[], None] = lambda: None,
    ) -> R:
        """Retries transient failures, those that `read` raises too, and raises any other `Failure`."""
        failures, retry_at = 0, 0.0
        while True:
            while (pause := max(retry_at, self._paused_until) - time.monotonic()) > 0:
                if cancelled.wait(pause):
                    raise Cancelled
            answered = self._answered
            try:
                return self.post_once(route, body, read)
            except Failure as failure:
                others = {field: value for field, value in body.items() if field not in ("model", "messages", "prompt")}
                failure.sent = [_contents(body), others]
                if not self._is_retryable(failure, failures):
                    raise
                if failure.wait:  # It holds for all our calls, and not for this one alone.
                    self._paused_until = max(self._paused_until, time.monotonic() + failure.wait)
                else:
                    retry_at = time.monotonic() + min(_MAX_BACKOFF, FIRST_WAIT * 2**failures) * random.uniform(0.75, 1)
                on_retry()
                if failure.cause not in self._mentioned:
                    self._mentioned.add(failure.cause)
                    progress.say(
                        f"  A call to {self._address.url} failed ({self.quoted(failure)}), and is tried again."
                    )
                # Under a rate limit that lets other calls through, this one is only waiting its turn.
                failures += failure.cause != Cause.BUSY or self._answered == answered

    def stopped(self, failure: Failure) -> RunStopped:
        url, variable = self._address.url, self._address.key_variable
        said = self.quoted(failure)
        match failure.cause:
            case Cause.KEY if self._key:  # Its own words may quote a part of the key.
                text = f"refused the key in {self._key.variable} ({failure.said[:3]}). Put a valid one in {variable}"
            case Cause.KEY:
                text = f"wants a key ({failure.said[:3]}), and none is set for this server. Put it in {variable}"
            case Cause.MODEL:
                text = f"has no model called {self._model!r} ({said}). {self._other_models()}"
            case Cause.QUOTA:
                text = f"says that the quota is spent ({said}). Add credit, or use another key"
            case Cause.ADDRESS:
                text = f"is no chat endpoint ({said}). Check the address, which usually ends in /v1"
                text += ". Redirects are not followed" * said.startswith("3")
            case Cause.DOWN:
                text = f"cannot be reached ({said}). Check the address, and that the server is running"
            case Cause.BUSY if (failure.wait or 0) > _MAX_RETRY_AFTER:
                text = f"asks for a pause of {failure.wait:,.0f} seconds ({said}). Come back after that"
            case Cause.BUSY:
                text = f"stays too busy ({said}). Lower --concurrency, raise --retries, or come back later"
            case Cause.SLOW:
                text = f"gives no answer in {self._timeout:g} seconds. Raise --timeout, or lower --concurrency"
            case Cause.BROKEN:
                text = f"keeps failing ({said}). Check the address, and the server's log"
            case Cause.TOO_LONG:
                text = f"has no room for a reply of this length ({said}). Lower --reply-tokens"
            case _:
                text = f"refuses even a plain request ({said}). Check the model's name, and any --extra-body"
        return RunStopped(f"{url} {text.rstrip('.')}.")

    def quoted(self, failure: Failure) -> str:
        said = self._key.redact(failure.said) if self._key else failure.said
        said = said.encode(errors="replace").decode()
        status = said[:5] if said[:3].isdecimal() else ""
        return first_line(
            Exception(status + without_echo(said.removeprefix(status), failure.sent, self._call_log.secrets))
        )

    def _is_retryable(self, failure: Failure, failures: int) -> bool:
        most = self._retries
        if failure.cause == Cause.DOWN:
            most = min(most, _RETRIES_WHEN_DOWN if self._answered else _RETRIES_TO_FIRST_CONTACT)
        return failure.cause in TRANSIENT and failures < most and (failure.wait or 0) <= _MAX_RETRY_AFTER

    def post_once(self, route: str, body: Mapping[str, Any], read: Callable[[str], R]) -> R:
        try:
            content = self._client.post(route, body=body, cast_to=bytes)
        except openai.APIStatusError as error:
            prompt = " ".join(_contents(body))
            raise Failure.of(error.status_code, error.response.text, error.response.headers, prompt) from None
        except openai.APIConnectionError as error:
            reason = error.__cause__ or error
            never_met = type(reason).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError")
            is_slow = isinstance(error, openai.APITimeoutError)
            cause = Cause.DOWN if never_met else Cause.SLOW if is_slow else Cause.BROKEN
            raise Failure(cause, str(reason) or type(reason).__name__) from None
        answer = read(content.decode(errors="replace"))
        self._answered += 1
        return answer

    def _without_key(self, text: str) -> str:
        return self._key.redact(text, is_reply=True) if self._key else text

    def _other_models(self) -> str:
        try:
            listing = self._client.get("/models", cast_to=bytes, options={"timeout": _CONNECT_SECONDS})
            names = sorted(self._without_key(str(entry["id"])) for entry in json.loads(listing)["data"])
        except (openai.APIError, ValueError, LookupError, TypeError):
            names = []
        if len(names) > _MAX_MODELS_NAMED:
            return f"{suggest(self._model, names).partition('Choose from')[0]}It has {some(names)}"
        return suggest(self._model, names) if names else "Check the name"

    def _authorize(self, request: Any) -> None:
        if not (self._key and self._key.variable.startswith("OPENAI") and not self._address.is_loopback):
            for name in set(request.headers) - _PLAIN_HEADERS:
                del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key.value}"


def _contents(body: Mapping[str, Any]) -> list[str]:
    if "messages" not in body:
        return [str(body.get("prompt", ""))]
    calls = (call["function"]["arguments"] for turn in body["messages"] for call in turn.get("tool_calls", ()))
    return [*(turn["content"] or "" for turn in body["messages"]), *calls]
