"""Comparing chat templates by what they render, so that another spelling of the same template is no difference."""

from collections.abc import Iterator
from typing import Any

from truing.compression.conversion.checkpoints import Checkpoint
from truing.compression.conversion.differences import Difference
from truing.core.errors import first_line

QUESTION = {"role": "user", "content": "Where is my order?"}
ANSWER = {"role": "assistant", "content": "It left on Monday."}
_SYSTEM = {"role": "system", "content": "You work for a shop."}
_FOLLOW_UP = {"role": "user", "content": " Thanks!\nAnd the invoice? "}
_ARGUMENTS = {"type": "object", "properties": {"id": {"type": "string", "description": "Its id."}}, "required": ["id"]}
_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "find", "description": "Finds an order.", "parameters": _ARGUMENTS},
}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "find", "arguments": {"id": "A-17"}}}
_TOOL_TURNS: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "find", "tool_call_id": "call00001", "content": '{"status": "sent"}'},
]
_SECOND_TOOL = {"type": "function", "function": {**_TOOL["function"], "name": "cancel"}}
_SECOND_CALL = {"type": "function", "id": "call00002", "function": {"name": "cancel", "arguments": {"id": "B-29"}}}
CALL = _TOOL_TURNS[0]
TOOLS = {"tools": [_TOOL, _SECOND_TOOL]}
_CHATS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a plain question": ([QUESTION], {}),
    "a system message": ([_SYSTEM, QUESTION], {}),
    "several turns": ([QUESTION, ANSWER, _FOLLOW_UP], {}),
    "tools": ([QUESTION], {"tools": [_TOOL]}),
    "a tool call and its result": ([QUESTION, *_TOOL_TURNS], {"tools": [_TOOL]}),
    "several tools with a system message": ([_SYSTEM, QUESTION], TOOLS),
    "parallel tool calls": ([QUESTION, CALL | {"tool_calls": [_CALL, _SECOND_CALL]}, _TOOL_TURNS[1]], TOOLS),
    "a question with thinking on": ([QUESTION], {"enable_thinking": True}),
    "a question with thinking off": ([QUESTION], {"enable_thinking": False}),
}


def rendered(checkpoint: Checkpoint, messages: list[Any], **options: Any) -> str | Exception:
    try:
        return checkpoint.render(messages, **options)
    except Exception as error:  # A template is a program, and may raise anything.
        return error


def compare_templates(original: Checkpoint, shipped: Checkpoint) -> Iterator[Difference]:
    if not original.template():
        if shipped.template():
            yield Difference("note", "it has a chat template, and the original has none")
        return
    for what, (messages, options) in _CHATS.items():
        before, after = (rendered(one, messages, add_generation_prompt=True, **options) for one in (original, shipped))
        if not isinstance(before, str):
            continue
        if not shipped.template():
            yield Difference("fault", "it has no chat template", before, "", is_text=True)
            return
        if not isinstance(after, str):
            yield Difference("fault", f"its chat template fails on {what} ({first_line(after)})", before)
            continue
        # Start tokens are compared apart: the template or the tokenizer may add them.
        if before != after and without_start(original, before) != without_start(shipped, after):
            yield Difference("change", f"its chat template renders {what} differently", before, after, is_text=True)


def without_start(checkpoint: Checkpoint, prompt: str) -> str:
    return prompt.removeprefix(checkpoint.name_of(checkpoint.bos) * checkpoint.start_tokens(prompt))
