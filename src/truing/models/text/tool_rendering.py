"""Whether a chat template renders tools and calls, and in which form it wants them. Templates do not say."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from truing.data.messages import Message
from truing.data.tool_calls import ToolCall

TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError)
"""The latter is what joining a text to an object or to None raises."""
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "find_order",
        "description": "Finds a parcel.",
        "parameters": {"type": "object", "properties": {"id": {"type": "string", "description": "Its id."}}},
    },
}
_QUESTION = Message("user", "Where is it?")
CALLING = Message("assistant", "", calls=(ToolCall("find_order", '{"id": "A17"}', "call00100"),))


@dataclass(frozen=True)
class Support:
    shows_tools: bool = False
    shows_calls: bool = False
    arguments_as_text: bool = False
    shows_parallel_calls: bool = False


def for_template(turn: Message, *, arguments_as_text: bool) -> dict[str, Any]:
    """gpt-oss's template has its own name for the reasoning."""
    return turn.as_openai(arguments_as_text=arguments_as_text) | (
        {"thinking": turn.reasoning} if turn.reasoning else {}
    )


def probe(render: Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]) -> Support:
    def shows(text: str, turns: list[Message], *, as_text: bool = False) -> bool:
        with suppress(*TEMPLATE_ERRORS):
            rendered = render([for_template(turn, arguments_as_text=as_text) for turn in turns], [TOOL])
            return text in rendered and "{'id': 'A17'}" not in rendered  # That is Python's text of an object.
        return False

    takes_objects, takes_text = (shows("A17", [_QUESTION, CALLING], as_text=as_text) for as_text in (False, True))
    twice = replace(CALLING, calls=(*CALLING.calls, ToolCall("find_order", '{"id": "B29"}', "call00101")))
    is_parallel = shows("B29", [_QUESTION, twice], as_text=not takes_objects)
    return Support(shows("find_order", [_QUESTION]), takes_objects or takes_text, not takes_objects, is_parallel)
