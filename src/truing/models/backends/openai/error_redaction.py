"""Redacting a server's error, which may quote the request in any escaping, and truncated anywhere."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from truing.data.sensitive import Matcher, quotation_start

_MAX_CHARACTERS = 2000
_MIN_SECRET_FRAGMENT = 4
_MAX_SHORT_TEXT = 40  # It may have too few letters to count as a quotation, so it is looked for whole.
# The keys of a request, and text that is encoded, perhaps more often than can be undone.
_ECHO = re.compile(r"""\\*["'](messages|role|content)\\*["'] ?:|%[0-9A-F]{2}|\\+[ux][0-9a-f]{2}|[\w+/]{48}""", re.I)
_QUOTE_MARK = re.compile(r"""(?<!\w)["'`“«]|[=:] ?[{\[]""")
_ELLIPSIS = re.compile(r"\.\.\.|…")


def without_echo(said: str, sent: Any, secrets: Sequence[str]) -> str:
    """`said`, up to where it starts to repeat a secret or a text in `sent`."""
    said, texts = said[:_MAX_CHARACTERS], list(_texts(sent))
    matcher = Matcher([*secrets, *(text for text in texts if len(text) < _MAX_SHORT_TEXT)])
    starts = [
        quotation_start(said, texts),
        quotation_start(said, secrets, shortest=_MIN_SECRET_FRAGMENT),
        *(match.start for match in matcher.matches(said) if match.end - match.start > 1),
        *(found.start() for found in _ECHO.finditer(said)),
    ]
    if (ellipsis := _ELLIPSIS.search(said)) and (mark := _QUOTE_MARK.search(said, 0, ellipsis.start())):
        starts.append(mark.start())  # An excerpt, whose parts may be too short to be known.
    start = min((start for start in starts if start is not None), default=None)
    if start is None:
        return said
    whole_words = said[:start].rpartition(" ")[0]
    return f"{whole_words} [the rest may quote the request]".lstrip()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
