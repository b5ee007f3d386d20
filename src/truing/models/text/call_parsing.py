"""Finding the tool calls in what a local model wrote, as its server would. Imports no torch."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truing.data.tool_calls import ToolCall
from truing.models.text.reasoning import CHANNEL
from truing.models.text.replies import Reply

Tools = Sequence[Mapping[str, Any]]
_BAR, _LOW = "\uff5c", "\u2581"  # As DeepSeek writes | and _.
_DSML = f"{_BAR}DSML{_BAR}"
_DEEPSEEK = [f"<{_BAR}tool{_LOW}{part.replace('_', _LOW)}{_BAR}>" for part in ("calls_begin", "call_begin", "sep")]
_DEEPSEEK_ENDS = [f"<{_BAR}tool{_LOW}{part}{_LOW}end{_BAR}>" for part in ("call", "calls")]
_OPENINGS = (
    *("<tool_call>", "<tool_calls>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call_start|>"),
    *("<|python_start|>", "<|tool_call>", "<|tool_call_begin|>", *_DEEPSEEK[:2]),
)
_CLOSINGS = ("</tool_call>", "</tool_calls>", "<|/tool_call|>", "<|tool_call_end|>", "<|python_end|>", "<tool_call|>")
_KIMI = "<|tool_call_argument_begin|>"
_GEMMA_QUOTE = '<|"|>'
MARKS = (*_OPENINGS, *_CLOSINGS, *_DEEPSEEK_ENDS, _DEEPSEEK[2], "[ARGS]", "[CALL_ID]", _GEMMA_QUOTE, _DSML, _KIMI)
"""Special tokens that decoding must keep, since they set a call apart."""


def _any_of(marks: Sequence[str]) -> str:
    return "|".join(map(re.escape, marks))


_INVOKE = f"<(?:{_DSML})?invoke"  # MiniMax, and DeepSeek from V3.2 on
_WRAPPER = re.compile(rf"</?(?:minimax:tool_call|{_DSML}\w+_calls)>|<\|tool_calls_section_\w+\|>")
_OPENING = re.compile(rf"(?:(?:{_any_of(_OPENINGS)})\s*)+|(?=<function=|{_INVOKE} )")
_CLOSING = re.compile(rf"(?:\s*(?:{_any_of([*_CLOSINGS, *_DEEPSEEK_ENDS])}|```|</function>))*")
_NAMED = re.compile(
    rf"<function=(?P<llama>[\w.-]+)>\s*(?=\{{)|(?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
    rf"|function{_DEEPSEEK[2]}(?P<fenced>[\w.-]+)\s*```json\s*|(?P<deepseek>[\w.-]+){_DEEPSEEK[2]}"
    rf"|functions\.(?P<kimi>[\w.-]+):\d+{re.escape(_KIMI)}"
)
_XML_FORMS = [
    (re.compile(call, re.DOTALL), re.compile(argument, re.DOTALL))
    for call, argument in (
        (r"<function=([\w.-]+)>(.*?)</function>", r"<parameter=([\w.-]+)>\n?(.*?)\n?</parameter>"),  # Qwen
        (
            rf'{_INVOKE} name="([\w.-]+)">(.*?)</[^<>]*invoke>',
            r'parameter name="([\w.-]+)"[^<>]*>(.*?)</[^<>]*parameter>',
        ),
        (
            r"([\w.-]+)\s*((?:<arg_key>.*?)?)(?=</tool_call>)",
            r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),  # GLM
    )
]
_GEMMA = re.compile(r"call:([\w.-]+)(\{.*?\})(?=<tool_call\|>)", re.DOTALL)
_HARMONY = re.compile(r"to=functions\.([\w.-]+).{0,80}?<\|message\|>\s*", re.DOTALL)
_PYTHONIC = re.compile(r"\[\s*[\w.]+\(.*\)\s*\]", re.DOTALL)
_UNREADABLE = (ValueError, SyntaxError, RecursionError, TypeError, MemoryError)


def read_reply(output: str, tools: Tools = (), *, cut_off: bool = False, log_prob: float | None = None) -> Reply:
    """A call that is malformed stays in the text. One with no mark around it counts only if its tool is on offer."""
    reply = Reply.of(output, cut_off=cut_off, log_prob=log_prob)
    if CHANNEL in output:
        return reply.calling(reply.text, [*_harmony_calls(output)])
    content, calls = _marked_calls(reply.text, tools)
    if tools and not calls:
        with suppress(*_UNREADABLE):
            bare, end = _calls_at(reply.text, 0, tools)
            if end == len(reply.text) and {call.name for call in bare} <= {one["function"]["name"] for one in tools}:
                content, calls = "", bare
    parsed = reply.calling(content, calls)
    return parsed if parsed.text == reply.text else replace(parsed, raw=reply.text)


def _marked_calls(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
    content, calls, done = "", [], 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= done:
            with suppress(*_UNREADABLE):
                found, end = _calls_at(text, opening.end(), tools)
                closing = _CLOSING.match(text, end)
                if closing and (closing[0] or not opening[0].startswith("<tool_call>")):
                    content, done = content + text[done : opening.start()], closing.end()
                    calls += found
    return _WRAPPER.sub("", content + text[done:]) if calls else text, calls


def _calls_at(text: str, start: int, tools: Tools) -> tuple[list[ToolCall], int]:
    """The calls that start here, and where they end. Raises one of `_UNREADABLE` if none does."""
    if named := _NAMED.match(text, start):
        arguments, end = json.JSONDecoder().raw_decode(text, named.end())
        return [_call(named[named.lastgroup or 0], arguments)], end
    for call, argument in _XML_FORMS:
        if xml := call.match(text, start):
            typed = _typing(xml[1], tools)
            return [_call(xml[1], {key: typed(key, value) for key, value in argument.findall(xml[2])})], xml.end()
    if gemma := _GEMMA.match(text, start):
        parts = enumerate(gemma[2].split(_GEMMA_QUOTE))
        written = (json.dumps(one) if at % 2 else re.sub(r"([\w.-]+)\s*:", r'"\1":', one) for at, one in parts)
        return [_call(gemma[1], json.loads("".join(written)))], gemma.end()
    if pythonic := _PYTHONIC.match(text, start):
        listed: Any = ast.parse(pythonic[0], mode="eval").body
        return [*map(_python_call, getattr(listed, "elts", [listed]))], pythonic.end()
    value, end = json.JSONDecoder().raw_decode(text, start)
    if not (calls := [*map(ToolCall.of, value if isinstance(value, list) else [value])]):
        raise ValueError
    return calls, end


def _call(name: str, arguments: Any) -> ToolCall:
    return ToolCall.of({"name": name, "arguments": arguments})


def _python_call(node: Any) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError
    return _call(ast.unparse(node.func), {one.arg: ast.literal_eval(one.value) for one in node.keywords})


def _typing(name: str, tools: Tools) -> Callable[[str, str], Any]:
    """XML has only text, so a value is JSON unless the tool's schema says that it is a string."""
    schema = next((one["function"].get("parameters") for one in tools if one["function"]["name"] == name), None) or {}

    def typed(key: str, value: str) -> Any:
        stated = (schema.get("properties") or {}).get(key)
        is_text = isinstance(stated, Mapping) and stated.get("type") in ("string", ["string", "null"])
        for parse in () if is_text else (json.loads, ast.literal_eval):  # Templates write True, as Python does.
            with suppress(*_UNREADABLE):
                return parse(value)
        return value

    return typed


def _harmony_calls(output: str) -> Iterator[ToolCall]:
    for header in _HARMONY.finditer(output):
        with suppress(*_UNREADABLE):
            yield _call(header[1], json.JSONDecoder().raw_decode(output, header.end())[0])
