"""Reading a chat completion, of which any part may be missing."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from truing.models.endpoints.failures import Cause, Failure
from truing.models.replies import Reply

FILTERED = "the server's filter withheld the reply"
_NO_LOG_PROB = -9999.0


@dataclass(frozen=True)
class Answer:
    """What the server said, as the ledger keeps it."""

    content: str = ""
    reasoning: str = ""
    cut_off: bool = False
    refused: bool = False
    withheld: str | None = None
    log_prob: float | None = None
    reasoning_tokens: int = 0
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    model: str = ""

    @classmethod
    def read(cls, body: str, cleaned: Callable[[str], str]) -> "Answer":
        try:
            found = json.loads(body)
        except (ValueError, RecursionError):
            found = None
        choice, usage = _at(found, "choices", 0), _at(found, "usage")
        message, ending = _at(choice, "message"), _at(choice, "finish_reason")
        if _at(found, "error") and not message:  # Gateways pass an error on under the status 200.
            status = _count(_at(found, "error", "code")) or 0
            raise Failure.of(status if 400 <= status < 600 else 500, body, {})
        if (not isinstance(message, dict) and ending != "content_filter") or ending in ("error", "abort"):
            raise Failure(Cause.BROKEN, "its answer is no whole chat completion")
        content, refusal = _text(_at(message, "content")), _text(_at(message, "refusal"))
        reasoning = _text(_at(message, "reasoning")) or _text(_at(message, "reasoning_content"))
        return cls(
            content=cleaned(content if content.strip() else refusal),
            reasoning=cleaned(reasoning),
            cut_off=ending == "length",
            refused=bool(refusal.strip()),
            withheld=FILTERED if ending == "content_filter" else None,
            log_prob=_mean_log_prob(_at(choice, "logprobs", "content")),
            reasoning_tokens=_count(_at(usage, "completion_tokens_details", "reasoning_tokens")) or 0,
            prompt_tokens=_count(_at(usage, "prompt_tokens")) or None,  # Zero stands in for no count.
            reply_tokens=_count(_at(usage, "completion_tokens")),
            model=cleaned(_text(_at(found, "model"))),
        )

    @property
    def has_reasoned(self) -> bool:
        inline = Reply.of(self.content)
        return bool(self.reasoning.strip() or self.reasoning_tokens or inline.reasoning)

    @property
    def only_closes_reasoning(self) -> bool:
        """The sign of a template that opens the block in the prompt."""
        return "</think>" in self.content and "<think>" not in self.content

    def as_reply(self, *, starts_in_reasoning: bool) -> Reply:
        is_unclosed = starts_in_reasoning and self.cut_off and not self.reasoning and "</think>" not in self.content
        reply = Reply.of("<think>" * is_unclosed + self.content, cut_off=self.cut_off, log_prob=self.log_prob)
        reply = replace(
            reply, reasoning=self.reasoning.strip() or reply.reasoning, withheld=self.withheld, refused=self.refused
        )
        if self.cut_off and not (reply.text or reply.withheld):
            return replace(reply, withheld="reasoning used up the reply's tokens; raise --reasoning-tokens")
        return reply


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_text(part if isinstance(part, str) else _at(part, "text")) for part in value)
    # JSON can spell half of a character, which no file can hold.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(value, str) else ""


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _mean_log_prob(tokens: Any) -> float | None:
    given = [_at(token, "logprob") for token in tokens] if isinstance(tokens, list) else []
    known = [value for value in given if isinstance(value, int | float) and _NO_LOG_PROB < value < math.inf]
    return sum(known) / len(known) if known else None
