"""Tool calls and tool definitions, as rows and servers spell them, and the one form of a call as text."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truing.data.structured import json_in_cell

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_SHOWN = re.compile(rf"\n?{_OPEN}(\{{.*?\}}){_CLOSE}")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args", "params")
_OTHER_KEYS = {"name", "id", "type", "index", "description", "call_id"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str = "{}"
    """A JSON object, as text, so that a call can be hashed."""
    id: str = field(default="", compare=False)

    @classmethod
    def of(cls, given: Any) -> "ToolCall":
        """From OpenAI's, Anthropic's or a bare object. Raises `ValueError` with what is wrong."""
        if not isinstance(given, Mapping):
            raise ValueError("is no JSON object")
        function = given["function"] if isinstance(given.get("function"), Mapping) else given
        if not (isinstance(name := function.get("name"), str) and name.strip()):
            raise ValueError("has no name")
        given_keys = {key for key, value in function.items() if value is not None}
        if not given_keys & {*_ARGUMENT_KEYS} and (unknown := sorted(given_keys - _OTHER_KEYS)):
            raise ValueError(f"of {name} has `{unknown[0]}` in place of `arguments`")
        written: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) not in (None, "")), {})
        if not isinstance(arguments := json_in_cell(written), Mapping):
            raise ValueError(f"of {name} has arguments that are no JSON object")
        return cls(name.strip(), as_json(arguments), str(given.get("id") or ""))

    @property
    def parsed(self) -> dict[str, Any]:
        return json.loads(self.arguments)

    @property
    def text(self) -> str:
        """The same whichever model or server it came from."""
        return f"{_OPEN}{as_json({'name': self.name, 'arguments': self.parsed})}{_CLOSE}"

    @property
    def values(self) -> list[str]:
        """What the arguments say, without their keys."""
        return [*_leaves(self.parsed)]

    def as_openai(self, *, as_text: bool) -> dict[str, Any]:
        """Servers take the arguments as text, and most chat templates as an object."""
        function = {"name": self.name, "arguments": self.arguments if as_text else self.parsed}
        return {"id": self.id, "type": "function", "function": function}


def with_calls(content: str, calls: Iterable[ToolCall]) -> str:
    return "\n".join(filter(None, [content, *(call.text for call in calls)]))


def split_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The reverse of `with_calls`. What is no whole call stays in the text."""
    calls: list[ToolCall] = []

    def taken(found: re.Match[str]) -> str:
        try:
            calls.append(ToolCall.of(json_in_cell(found[1])))
        except ValueError:
            return found[0]
        return ""

    return _SHOWN.sub(taken, text).strip() if _OPEN in text else text, tuple(calls)


def tools_as_json(given: Any) -> str:
    """Definitions in OpenAI's form, from that, Anthropic's or bare ones. Raises `ValueError` with what is wrong."""
    listed = json_in_cell(given)
    if not isinstance(listed := [listed] if isinstance(listed, Mapping) else listed, list):
        raise ValueError("are no JSON list")
    tools = []
    for tool in map(json_in_cell, listed):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise ValueError("hold one that has no name")
        fields = {"parameters" if key == "input_schema" else key: one for key, one in function.items() if key != "type"}
        schema = fields.get("parameters") or {}
        if not (isinstance(schema, Mapping) and isinstance(schema.get("properties") or {}, Mapping)):
            raise ValueError(f"hold {function['name']}, whose parameters are no JSON schema")
        tools.append({"type": "function", "function": {key: one for key, one in fields.items() if one is not None}})
    return as_json(tools) if tools else ""


def as_json(value: Any) -> str:
    """JSON can spell half of a character, which no file can hold. A Parquet file can hold a date."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()


def _leaves(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)
