"""One way in which a shipped file differs from its original, and how to quote it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from truing.models.text.tokenization import shared_length

Severity = Literal["fault", "change", "note"]
"""A fault always fails, a change fails unless it is expected, and a note is what sound conversions have too."""
_CONTEXT, _MOST = 16, 60  # In characters.


@dataclass(frozen=True)
class Difference:
    severity: Severity
    says: str
    original: str = ""
    shipped: str = ""
    is_text: bool = False
    """Whether the two are long texts, of which the summary quotes only where they part."""


def quoted(value: Any) -> str:
    """With line ends written out, since they are often all that differs."""
    return json.dumps(value, ensure_ascii=False)


def parting(original: str, shipped: str) -> tuple[str, str]:
    """Each text from just before the first difference to just after the last."""
    start = shared_length(original, shipped)
    tail = shared_length(original[start:][::-1], shipped[start:][::-1])

    def excerpt(text: str) -> str:
        first, last = max(0, start - _CONTEXT), min(len(text) - tail + _CONTEXT, start + _MOST)
        return "…" * bool(first) + quoted(text[first:last]) + "…" * (last < len(text))

    return excerpt(original), excerpt(shipped)
