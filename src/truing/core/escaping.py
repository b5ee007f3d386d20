"""Keeping text from users and models as text."""

import re

# Control characters drive terminals and are illegal in XML; the bidirectional overrides reorder what is displayed.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with each control character written out, as in `\\x1b`. Tabs and line ends stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
