"""Keeping text from users and models as text."""

import re
from typing import Any

# Control characters drive terminals and are illegal in XML; the bidirectional overrides reorder what is displayed.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with each control character written out, as in `\\x1b`. Tabs and line ends stay."""
    return _UNPRINTABLE.sub(_escape, text)


def on_one_line(text: str) -> str:
    """With line ends written out too, so that no text can pass for a line of ours, or for a command to a CI runner."""
    return re.sub("[\n\u2028\u2029]", _escape, printable(text))


def encodable(value: Any) -> Any:
    """JSON-like data in which each lone surrogate is written out, since UTF-8 has no bytes for one."""
    if isinstance(value, dict):
        return {encodable(key): encodable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [encodable(part) for part in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
