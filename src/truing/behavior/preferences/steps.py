"""Replies in numbered steps: writing them, and finding each step by its place in the text."""

import bisect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_HEADING = re.compile(r"(?:\*\*|#+ ?)?(?<![^\W_])Step ?(\d{1,3})(?:\*\*)? ?:(?:\*\*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Span:
    """One step, by character offsets: its heading begins at `start`, and its own words at `body`."""

    start: int
    body: int
    text: str


def format_steps(steps: Iterable[str]) -> str:
    return "\n".join(f"Step {number}: {step}" for number, step in enumerate(steps, start=1))


def split_steps(text: str, max_steps: int | None = None, *, first: int = 1) -> list[Span]:
    """Headings count only in order, and the last step runs to the end. Text without any is one step."""
    headings: list[re.Match[str]] = []
    for heading in _HEADING.finditer(text):
        if int(heading[1]) == first + len(headings) and len(headings) != max_steps:
            headings.append(heading)
    if not headings:
        return [Span(0, 0, text.strip())]
    ends = [*(heading.start() for heading in headings[1:]), len(text)]
    return [
        Span(one.start(), one.end(), text[one.end() : end].strip()) for one, end in zip(headings, ends, strict=True)
    ]


def without_heading(step: str) -> str:
    heading = _HEADING.match(step := step.strip())
    return step[heading.end() :].strip() if heading else step


def token_at(offset: int, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> int:
    """The index of the token that holds this character. Tokenizing a step again would give other tokens."""
    return bisect.bisect_right(range(len(tokens)), offset, key=lambda index: len(decode(tokens[: index + 1])))
