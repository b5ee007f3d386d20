"""Word-level differences between two replies."""

import re
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

# A number stays whole. Chinese, Japanese and Thai have no spaces, so there each character is a word.
_PIECE = re.compile(r"\d+(?:[.,:]\d+)*|[^\W\d\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+|\s+|.", re.DOTALL)
_MIN_SHARED_PIECES = 4  # A shorter match inside a rewritten passage is chance, and would only chop it up.
_CONTEXT_WORDS, _MAX_CHANGED_WORDS = 3, 8


class Hunk(NamedTuple):
    """A stretch of the first text from `start` on, and what stands for it in the second. They may be equal."""

    start: int
    old: str
    new: str

    @property
    def is_change(self) -> bool:
        return self.old != self.new


def word_diff(before: str, after: str) -> list[Hunk]:
    old, new = _PIECE.findall(before), _PIECE.findall(after)
    starts = [0, *accumulate(map(len, old))]
    hunks: list[Hunk] = []
    i = j = 0
    for a, b, size in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        if size >= _MIN_SHARED_PIECES or a == b == 0 or (a + size, b + size) == (len(old), len(new)):
            shared = "".join(old[a : a + size])
            hunks += [Hunk(starts[i], "".join(old[i:a]), "".join(new[j:b])), Hunk(starts[a], shared, shared)]
            i, j = a + size, b + size
    return [hunk for hunk in hunks if hunk.old or hunk.new]


def change_at(before: str, after: str, offset: int | None = None) -> tuple[str, str] | None:
    """The change at this offset of `before`, or else the first one: both versions, with a few words around them."""
    hunks = word_diff(before, after)
    for at, hunk in enumerate(hunks):
        if hunk.is_change and (offset is None or hunk.start - 1 <= offset <= hunk.start + len(hunk.old)):
            lead = "".join(re.findall(r"\S+\s*", hunks[at - 1].old)[-_CONTEXT_WORDS:]) if at else ""
            tail = _first_words("".join(one.old for one in hunks[at + 1 : at + 2]), 1)
            sides = (_first_words(side + tail, _MAX_CHANGED_WORDS) for side in (hunk.old, hunk.new))
            old, new = ((lead + side).strip() for side in sides)
            return old, new
    return None


def _first_words(text: str, count: int) -> str:
    return "".join(re.findall(r"\s*\S+", text)[:count])
