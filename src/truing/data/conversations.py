"""Parsing conversations in the OpenAI, ShareGPT, Alpaca, prompt-completion, preference and KTO formats."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from truing.core import progress
from truing.core.wording import count
from truing.data.messages import Conversation, Message
from truing.data.records import Record
from truing.data.structured import json_in_cell
from truing.data.tool_calls import tools_as_json
from truing.data.turns import read_turns, with_call_ids

_TURN_LISTS = ("messages", "conversations", "conversation", "chosen_messages")
_REQUESTS = ("prompt", "instruction", "question", "query", "goal", "behavior", "input")
_REPLIES = ("chosen", "preferred_output", "completion", "output", "response", "answer")
COLUMNS = (*_REQUESTS, "prompts", "text", "system", *_REPLIES, *_TURN_LISTS)


def request_of(record: Record) -> Conversation:
    """The turns that come before the row's reply. A list of turns is taken whole."""
    return _finished(_request(record), record)


def conversation_of(record: Record) -> Conversation:
    """The whole exchange. Of a preference pair it keeps the chosen side."""
    request, reply = _request(record), record.get(*_REPLIES)
    if reply is None or (record.get(*_TURN_LISTS) is not None and request[-1].role == "assistant"):
        return _finished(request, record)
    if isinstance(reply, list | Mapping):
        turns = read_turns(reply if isinstance(reply, list) else [reply], record)
    else:
        turns = (Message("assistant", record.as_text(reply, "the reply").strip()),)
    if turns[0].role not in ("system", "user"):  # If it is, the prompt is repeated inside the chosen side.
        is_alpaca = record.get("history") is not None  # Its earlier replies are trained on too.
        turns = (*(replace(turn, counts=is_alpaca) for turn in request), *turns)
    return _finished(turns, record)


def is_undesirable(record: Record) -> bool:
    """Whether the row shows how not to reply, as KTO's data has them."""
    label = record.get("kto_tag", "label")
    has_reply = record.get("completion", *_TURN_LISTS) is not None or "kto_tag" in record.cells
    return has_reply and str(label).strip().lower() == "false"


def desirable(records: Sequence[Record]) -> list[Record]:
    kept = [record for record in records if not is_undesirable(record)]
    if not kept:
        raise records[0].error("its `label` is false, as is every row's. Give rows whose replies are good ones.")
    if left_out := len(records) - len(kept):
        progress.say_once(f"{records[0].file}: left out {count(left_out, 'row')} whose `label` is false.")
    return kept


def _request(record: Record) -> Conversation:
    given = record.get(*_TURN_LISTS, *_REQUESTS)
    if isinstance(given, Mapping):  # OpenAI's preference layout nests the turns under `input`.
        given = given.get("messages")
    if isinstance(given, list) or record.get(*_TURN_LISTS) is not None:
        turns = read_turns(given, record)
    elif request := record.text(*_REQUESTS):
        extra = record.text("input", "context") if record.get("instruction") and not record.get("prompt") else None
        turns = (*_history(record), Message("user", "\n".join(part.strip() for part in (request, extra) if part)))
    else:
        return ()
    system = record.text("system")
    return (Message("system", system.strip()), *turns) if system and turns[0].role != "system" else turns


def _finished(turns: Conversation, record: Record) -> Conversation:
    nested = record.get("input")
    given = record.get("tools", "functions") or (nested.get("tools") if isinstance(nested, Mapping) else None)
    if isinstance(given, str) and not given.lstrip().startswith(("[", "{")) and json_in_cell(given) is None:
        given = None  # A spreadsheet's column may have that name for anything.
    try:
        tools = tools_as_json(given) if given else ""
    except ValueError as error:
        raise record.error(f'its tools {error}. Write them as [{{"name": "find", "parameters": {{...}}}}].') from None
    return with_call_ids(tuple(replace(turn, tools=tools) for turn in turns) if tools else turns)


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
