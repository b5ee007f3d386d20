"""Classifying a failed call. Servers word their errors differently, so they are read tolerantly."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any


class Cause(Enum):
    KEY = auto()
    MODEL = auto()
    QUOTA = auto()
    ADDRESS = auto()
    DOWN = auto()
    BUSY = auto()
    SLOW = auto()
    BROKEN = auto()
    """An error of the server's, a dropped connection, or an answer that cannot be read."""
    REFUSED = auto()
    """A request that the server will not take, for a reason that is none of the others."""
    FILTERED = auto()
    TOO_LONG = auto()
    USED_UP = auto()
    """The reply's tokens ran out before its answer began."""


TRANSIENT = (Cause.DOWN, Cause.BUSY, Cause.SLOW, Cause.BROKEN)
_QUOTA = r"insufficient[_ ](quota|credit|balance|fund)|credit balance|billing_hard_limit|budget[_ ](has been )?exceeded"
_FILTER = (
    r"invalid_prompt|content[_ ](policy|filter|management policy)|cyber_policy|requires moderation|prohibited_content"
    r"|data_inspection_failed|guardrail[_ ]intervened|(blocked|rejected)\b.{0,40}\b(safety|guardrail|moderation)"
)
_USED_UP = r"output limit was reached|could not finish the message|max_(\w+_)?tokens (limit )?(was )?reached"
_MODEL = r"model_not_found|(unknown|invalid|no such) model|\bmodel\b.*(not found|not exist)|is pinned to"
_TOO_LONG = r"context[_ ](length|size|window)|(prompt|input) is too long|maximum model length|model takes at most"


class Failure(Exception):
    def __init__(self, cause: Cause, said: str, wait: float | None = None, field: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.said = said
        self.wait = wait
        self.field = field
        self.sent: Any = None
        """What the request held that `said` must not be shown to repeat."""

    @classmethod
    def of(cls, status: int, body: str, headers: Mapping[str, str], prompt: str = "") -> "Failure":
        error = _error_in(body)
        message = _message(error)
        text = " ".join(str(part) for part in (error.get("code"), error.get("type"), message) if part).lower()
        said = f"{status}: {message}" if message else str(status)
        return cls(_cause(status, text, prompt.lower()), said, retry_after(headers), str(error.get("param") or ""))

    def names(self, field: str) -> bool:
        return field == self.field or bool(re.search(rf"\b{field}\b", self.said, re.IGNORECASE))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for: in milliseconds, in seconds, or as a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(0.0, seconds)
    try:
        date = email.utils.parsedate_tz(headers.get("retry-after"))
        return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None


def _cause(status: int, text: str, prompt: str) -> Cause:
    def says(pattern: str) -> bool:  # An error may repeat a prompt that speaks of an API key, or of insufficient funds.
        return any(found[0] not in prompt for found in re.finditer(pattern, text))

    if status == 402 or says(_QUOTA):
        return Cause.QUOTA
    if status in (429, 503, 529):
        return Cause.BUSY
    if status == 401:
        return Cause.KEY
    for pattern, cause in ((_FILTER, Cause.FILTERED), (_USED_UP, Cause.USED_UP), (_TOO_LONG, Cause.TOO_LONG)):
        if says(pattern):
            return cause
    if status < 500 and (says(_MODEL) or (status == 404 and "model" in text)):
        return Cause.MODEL
    if status == 403 or (status == 400 and says(r"api[_ ]key")):
        return Cause.KEY
    if status in (404, 405, 501) or 300 <= status < 400:
        return Cause.ADDRESS
    if status == 413:
        return Cause.TOO_LONG
    return Cause.BROKEN if status in (408, 409) or status >= 500 else Cause.REFUSED


def _error_in(body: str) -> dict[str, Any]:
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        found = "" if body.lstrip().startswith("<") else body  # A proxy's page says no more than its status.
    found = found[0] if isinstance(found, list) and found else found
    found = (found.get("error") or found) if isinstance(found, dict) else found
    return found if isinstance(found, dict) else {"message": found}


def _message(error: Mapping[str, Any]) -> str:
    said = error.get("message") or error.get("detail") or ""
    said = said.get("detail", said) if isinstance(said, dict) else said
    if isinstance(said, list):  # A validation error. Its `input` repeats the request, and is left out.
        said = "; ".join(f"{part.get('loc')} {part.get('msg')}" for part in said if isinstance(part, dict))
    return " ".join(str(said).split())
