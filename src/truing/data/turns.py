"""Reading a list of turns, as OpenAI, Anthropic, ShareGPT, TRL and LLaMA-Factory write them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from truing.core import progress
from truing.core.errors import suggest
from truing.data.cells import column_key
from truing.data.messages import Conversation, Message
from truing.data.records import Record
from truing.data.structured import json_in_cell
from truing.data.tool_calls import ToolCall, as_json

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_CONTENTS, _CALLS = ("content", "value", "refusal"), ("tool_calls", "function_call")
_REASONING, _WEIGHTS = ("reasoning_content", "reasoning", "thinking"), ("weight", "loss_weight", "loss", "train")
_CALLING_PARTS = ("tool_call", "tool_use", "function_call")
_CALL_FORM = 'Write it as {"name": "find", "arguments": {"id": 7}}.'


def read_turns(value: Any, record: Record) -> Conversation:
    value = json_in_cell(value)
    if not value or not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise record.error('the turns must be a list such as [{"role": "user", "content": "..."}].')
    fields = ({column_key(key): part for key, part in turn.items()} for turn in value)
    turns: list[Message] = []
    for turn in (turn for one in fields for turn in _turns_of(one, record)):
        # Some formats give each call a turn of its own.
        if turn.calls and not turn.content and turns and turns[-1].role == "assistant":
            turn = replace(turns[-1], calls=turns.pop().calls + turn.calls)
        turns.append(turn)
    return tuple(turns)


def read_calls(given: Any, record: Record) -> tuple[ToolCall, ...]:
    parsed = json_in_cell(given)
    try:
        return tuple(map(ToolCall.of, parsed if isinstance(parsed, list) else [parsed]))
    except ValueError as error:
        raise record.error(f"a tool call {error}. {_CALL_FORM}") from None


def with_call_ids(turns: Conversation) -> Conversation:
    """Servers and some templates need each result to name its call. Where a row has no ids, the order decides."""
    linked, waiting = [], []
    for at, turn in enumerate(turns):
        if turn.calls:  # Mistral's templates take only nine letters and digits.
            named = (replace(one, id=one.id or f"call{at:03}{number:02}") for number, one in enumerate(turn.calls))
            turn = replace(turn, calls=tuple(named))
            waiting = [*turn.calls]
        elif turn.role == "tool" and waiting:
            call = next((one for one in waiting if one.id == turn.call_id), waiting[0])
            waiting = [one for one in waiting if one is not call]
            turn = replace(turn, call_id=turn.call_id or call.id, name=turn.name or call.name)
        linked.append(turn)
    return tuple(linked)


def _turns_of(turn: dict[str, Any], record: Record) -> Iterator[Message]:
    """Anthropic's form puts the results of tools inside the user's turn."""
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    if role not in _ROLES:
        raise record.error(f"a turn has the role {role!r}. {suggest(role, _ROLES)}")
    if not turn.keys() & {*_CONTENTS, *_CALLS}:
        raise record.error(f"a turn has no content (it has: {', '.join(turn)}). Put its text under `content`.")
    content, given_calls, reasoning = (_first(turn, keys) for keys in (_CONTENTS, _CALLS, _REASONING))
    if role in _CALLING_ROLES and not given_calls:
        content, given_calls = None, content
    calls, thoughts = [*read_calls(given_calls, record)] if given_calls else [], [reasoning or ""]
    texts: list[str] = []
    parts = content if isinstance(content, list) else [] if content is None else [content]
    if _ROLES[role] == "tool" and not all(map(_is_text, parts)):
        parts = [as_json(content)]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in _CALLING_PARTS:
            calls += read_calls(part.get("value") or part, record)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            yield from _turns_of(result, record)
        else:
            (thoughts if kind in _REASONING else texts).append(_text(part, record))
    if calls and _ROLES[role] != "assistant":
        raise record.error(f"a turn of the role {role} holds a tool call. Move it to the assistant's turn.")
    if texts or calls or not parts or thoughts[1:]:
        yield Message(
            _ROLES[role],
            "\n".join(texts).strip(),
            _counts(turn, record),
            calls=tuple(calls),
            call_id=str(turn.get("tool_call_id") or ""),
            name=record.as_text(turn.get("name") or "", "a turn's name"),
            reasoning="\n".join(record.as_text(one, "a turn's reasoning") for one in thoughts).strip(),
        )


def _first(turn: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _is_text(part: Any) -> bool:
    return not isinstance(part, Mapping | list) or (isinstance(part, Mapping) and part.get("type") == "text")


def _text(part: Any, record: Record) -> str:
    if not isinstance(part, Mapping):
        return record.as_text(part, "a turn's content")
    kind = str(part.get("type") or "text")
    text = _first(part, ("text", "value", kind)) if kind.endswith("text") or kind in (*_REASONING, "refusal") else None
    if not isinstance(text, str):
        raise record.error("a turn holds an image or another part that is not text. Remove that part or the row.")
    return record.as_text(text, "a turn's content")


def _counts(turn: Mapping[str, Any], record: Record) -> bool:
    weight = _first(turn, _WEIGHTS)
    if weight is not None and not (isinstance(weight, int | float) and weight >= 0):
        raise record.error(f"a turn has the weight {weight!r:.20}. Give 0 to leave it out of the loss, or 1.")
    if weight not in (None, 0, 1):
        progress.say_once(f"{record.file}: every turn with a weight above 0 counts as one with the weight 1.")
    return weight != 0
