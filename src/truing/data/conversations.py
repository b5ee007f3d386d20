"""Parsing conversations in the OpenAI, ShareGPT, Alpaca, prompt-completion and preference formats."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truing.core.errors import suggest
from truing.data.cells import column_key
from truing.data.images import Image, image_from_cell
from truing.data.records import Record
from truing.data.structured import json_in_cell

_TURN_LISTS = ("messages", "conversations", "conversation")
_REQUESTS = ("prompt", "instruction", "question", "query", "goal", "behavior", "input")
_REPLIES = ("chosen", "preferred_output", "completion", "output", "response", "answer")
COLUMNS = (*_REQUESTS, "prompts", "text", "system", *_REPLIES, *_TURN_LISTS)

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    counts: bool = True
    """False for a turn that is context only, and takes no part in the loss."""
    images: tuple[Image, ...] = ()
    """Shown before the text."""


Conversation = tuple[Message, ...]


def with_image(turn: Message, given: Any, place: str, folder: Path = Path()) -> Message:
    return replace(turn, images=(*turn.images, image_from_cell(given, place, folder)))


def request_of(record: Record) -> Conversation:
    """The turns that come before the row's reply. A list of turns is taken whole."""
    given = record.get(*_TURN_LISTS, *_REQUESTS)
    if isinstance(given, Mapping):  # OpenAI's preference layout nests the turns under `input`.
        given = given.get("messages")
    if isinstance(given, list) or record.get(*_TURN_LISTS) is not None:
        turns = _turns(given, record)
    elif request := record.text(*_REQUESTS):
        extra = record.text("input", "context") if record.get("instruction") and not record.get("prompt") else None
        turns = (*_history(record), Message("user", "\n".join(part.strip() for part in (request, extra) if part)))
    else:
        return ()
    system = record.text("system")
    return (Message("system", system.strip()), *turns) if system and turns[0].role != "system" else turns


def conversation_of(record: Record) -> Conversation:
    """The whole exchange. Of a preference pair it keeps the chosen side."""
    request, reply = request_of(record), record.get(*_REPLIES)
    if reply is None or (record.get(*_TURN_LISTS) is not None and request[-1].role == "assistant"):
        return request
    if isinstance(reply, list | Mapping):
        turns = _turns(reply if isinstance(reply, list) else [reply], record)
    else:
        turns = (Message("assistant", record.as_text(reply, "the reply").strip()),)
    if turns[0].role in ("system", "user"):  # The prompt is repeated inside the chosen side.
        return turns
    is_alpaca = record.get("history") is not None  # Its earlier replies are trained on too.
    return (*(Message(turn.role, turn.content, is_alpaca) for turn in request), *turns)


def _history(record: Record) -> Conversation:
    pairs = record.get("history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise record.error('history must be a list of pairs, as in [["request", "reply"]].')
    roles = ("user", "assistant")
    return tuple(
        Message(role, record.as_text(text, "history").strip())
        for pair in pairs
        for role, text in zip(roles, pair, strict=True)
    )


def _turns(value: Any, record: Record) -> Conversation:
    value = json_in_cell(value)
    if not value or not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise record.error('the turns must be a list such as [{"role": "user", "content": "..."}].')
    return tuple(_turn({column_key(key): part for key, part in turn.items()}, record) for turn in value)


def _turn(turn: dict[str, Any], record: Record) -> Message:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    if role not in _ROLES:
        raise record.error(f"a turn has the role {role!r}. {suggest(role, _ROLES)}")
    if not turn.keys() & {"content", "value", "tool_calls"}:
        raise record.error(f"a turn has no content (it has: {', '.join(turn)}). Put its text under `content`.")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = "\n".join(_part(part, record) for part in content)
    if content is None:
        content = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
    return Message(_ROLES[role], record.as_text(content, "a turn's content").strip(), turn.get("weight") != 0)


def _part(part: Any, record: Record) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise record.error("a turn holds an image or another part that is not text. Remove that part or the row.")
    return text
