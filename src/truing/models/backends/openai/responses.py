"""Reading a chat completion, of which any part may be missing."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truing.data.structured import json_in_cell
from truing.data.tool_calls import ToolCall, as_json
from truing.models.backends.openai.errors import Cause, Failure
from truing.models.text.replies import Reply

FILTERED = "the server's filter withheld the reply"
_NO_LOG_PROB = -9999.0
# Finish reasons, as servers and the gateways in front of them spell them.
_BY_FILTER = re.compile(r"filter|safety|prohibited|block|recitation|spii|guardrail|moderat|sensitive|policy")
_BY_LENGTH = re.compile(r"length|max\w*token|token\w*limit|context\w*window")
_BY_FAULT = re.compile(r"error|abort")
# About the most tokens that a text can have taken.
_TOKEN = re.compile(rb"[A-Za-z]{1,3}|(?! \S)[\s\S]")
_MIN_VISIBLE_SHARE = 0.6


@dataclass(frozen=True)
class Answer:
    """What the server said, as the call log stores it."""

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
    hides_reasoning: bool = False
    had_room: bool = False
    calls: Sequence[str] = ()
    """The name and the arguments of each, as JSON."""

    @classmethod
    def read(cls, body: str, cleaned: Callable[[str], str]) -> "Answer":
        try:
            found = json.loads(body)
        except (ValueError, RecursionError):
            found = None
        choice, usage = _lookup(found, "choices", 0), _lookup(found, "usage")
        message, finish_reason = _lookup(choice, "message"), _finish_reason(found, choice)
        content, refusal = _text(_lookup(message, "content")), _text(_lookup(message, "refusal"))
        is_filtered = bool(_BY_FILTER.search(finish_reason)) or ("refusal" in finish_reason and not refusal.strip())
        is_cut = bool(_BY_LENGTH.search(finish_reason))
        if _lookup(found, "error") and not (message or is_filtered):  # Gateways pass an error on under the status 200.
            status = _count(_lookup(found, "error", "code")) or 0
            raise Failure.of(status if 400 <= status < 600 else 500, body, {})
        if not (is_filtered or is_cut) and (not isinstance(message, dict) or _BY_FAULT.search(finish_reason)):
            raise Failure(Cause.BROKEN, "its answer is no whole chat completion")
        reasoning = _text(_lookup(message, "reasoning")) or _text(_lookup(message, "reasoning_content"))
        read, written, total = (_count(_lookup(usage, f"{part}_tokens")) for part in ("prompt", "completion", "total"))
        # Gemini's reasoning shows only in the total.
        unlisted = max(0, total - read - (written or 0)) if read and total else 0
        cached = _count(_lookup(usage, "cache_read_input_tokens")) or 0
        return cls(
            content=cleaned(content if content.strip() else refusal),
            reasoning=cleaned(reasoning),
            cut_off=is_cut and not is_filtered,
            refused=bool(refusal.strip()),
            withheld=FILTERED if is_filtered else None,
            log_prob=_mean_log_prob(_lookup(choice, "logprobs", "content")),
            reasoning_tokens=_count(_lookup(usage, "completion_tokens_details", "reasoning_tokens")) or unlisted,
            prompt_tokens=max(read or 0, cached) or None,  # Zero stands in for no count.
            reply_tokens=(written or 0) + unlisted if unlisted else written,
            model=cleaned(_text(_lookup(found, "model"))),
            calls=[cleaned(as_json(_lookup(call, "function") or call)) for call in _calls(message)],
        )

    @property
    def has_reasoned(self) -> bool:
        inline = Reply.of(self.content)
        return bool(self.reasoning.strip() or self.reasoning_tokens or self.hides_reasoning or inline.reasoning)

    @property
    def only_closes_reasoning(self) -> bool:
        """The sign of a template that opens the block in the prompt."""
        if reasoning := Reply.of(self.content).reasoning:
            return self.content.lstrip().startswith(reasoning)
        return self.content.lstrip().startswith("</think>")

    def falls_short_of(self, tokens: int) -> bool:
        """Whether it was cut off with far less to show than these tokens, so that something unseen used them."""
        visible = len(_TOKEN.findall("".join([self.content, *self.calls]).encode()))
        return self.cut_off and min(visible, self.reply_tokens or visible) < _MIN_VISIBLE_SHARE * tokens

    def as_reply(self, *, starts_in_reasoning: bool) -> Reply:
        is_split = self.reasoning or "</think>" in self.content or Reply.of(self.content).reasoning
        is_unclosed = starts_in_reasoning and self.cut_off and not is_split
        reply = Reply.of("<think>" * is_unclosed + self.content, cut_off=self.cut_off, log_prob=self.log_prob)
        reply = replace(
            reply, reasoning=self.reasoning.strip() or reply.reasoning, withheld=self.withheld, refused=self.refused
        )
        content, calls = reply.text, []
        for written in self.calls:
            try:
                calls.append(ToolCall.of(json_in_cell(written)))
            except ValueError:  # It stays text, as a local model's would.
                content = f"{content}\n<tool_call>{written}".strip()
        reply = replace(reply, text=content).calling(content, calls)
        if self.cut_off and not (reply.text or reply.withheld):
            return replace(reply, withheld="reasoning used up the reply's tokens; raise --reasoning-tokens")
        return reply


def _calls(message: Any) -> list[Any]:
    listed = _lookup(message, "tool_calls")
    return listed if isinstance(listed, list) else [*filter(None, [_lookup(message, "function_call")])]


def _finish_reason(found: Any, choice: Any) -> str:
    """All that says why the reply ended. A gateway may put `stop` where its provider's own reason is another."""
    reasons = [_lookup(choice, field) for field in ("finish_reason", "finishReason", "native_finish_reason")]
    is_blocked = _lookup(found, "promptFeedback", "blockReason") or _lookup(found, "prompt_feedback", "block_reason")
    return " ".join(re.sub(r"[\s-]", "_", _text(reason).lower()) for reason in reasons) + " blocked" * bool(is_blocked)


def _lookup(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_text(part if isinstance(part, str) else _lookup(part, "text")) for part in value)
    # JSON can spell half of a character, which no file can hold.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(value, str) else ""


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _mean_log_prob(tokens: Any) -> float | None:
    given = [_lookup(token, "logprob") for token in tokens] if isinstance(tokens, list) else []
    known = [value for value in given if isinstance(value, int | float) and _NO_LOG_PROB < value < math.inf]
    return sum(known) / len(known) if known else None
