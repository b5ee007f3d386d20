"""Words in replies: splitting them, and telling which come from the prompt."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import snowballstemmer

from truing.data import samples

Phrase = tuple[str, ...]

# Chinese, Japanese and Thai have no spaces, so each character is a word. So is a symbol such as an emoji.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[\u2600-\u27bf\U0001f000-\U0001faff]")
_CALENDAR = (
    "monday tuesday wednesday thursday friday saturday sunday january february march april may june july august "
    "september october november december spring summer autumn winter"
)
_MISSPELLING = 0.8
_PORTER = snowballstemmer.stemmer("porter")
_LETTER = re.compile(r"^\W*([A-Z])(?:[^\w\s]|\s*$)|(?i:answer|option)(?: is)?\W+([A-Z])\b")


def words(text: str) -> Phrase:
    return tuple(word.casefold() for word in _WORD.findall(text))


@lru_cache(maxsize=65_536)
def stem(word: str) -> str:
    return _PORTER.stemWord(word) if len(word) > 3 else word


@cache
def common_words() -> frozenset[str]:
    """Everyday English: what the bundled samples write in lower case, and the calendar's names."""
    files = (samples.PROMPTS, samples.TEXT, samples.CALIBRATION, samples.FINETUNING)
    written = (word for file in files for word in _WORD.findall(file.read_text(encoding="utf-8")))
    return frozenset([*filter(str.islower, written), *words(_CALENDAR), "i"])


def spans(text: str) -> Iterator[tuple[str, int, int]]:
    """Each word, with where it starts and ends."""
    return ((found[0].casefold(), *found.span()) for found in _WORD.finditer(text))


def phrases(sequence: Sequence[str], length: int) -> Iterator[Phrase]:
    return (tuple(sequence[start : start + length]) for start in range(len(sequence) - length + 1))


class RougeL(NamedTuple):
    recall: float
    f1: float


def rouge_l(reply: str, reference: str, split: Callable[[str], Sequence[str]] = words) -> RougeL:
    """From the longest common subsequence of the two texts' terms."""
    found, wanted = split(reply), split(reference)
    longest = [0] * (len(wanted) + 1)
    for word in found:
        above = longest.copy()
        for at, other in enumerate(wanted):
            longest[at + 1] = above[at] + 1 if word == other else max(above[at + 1], longest[at])
    common = longest[-1]
    return RougeL(common / len(wanted), 2 * common / (len(wanted) + len(found))) if common else RougeL(0.0, 0.0)


def as_written(phrase: Phrase, text: str) -> str | None:
    """The phrase's first occurrence, with its own case and punctuation."""
    found = list(_WORD.finditer(text))
    for start, candidate in enumerate(phrases(words(text), len(phrase))):
        if candidate == phrase:
            return text[found[start].start() : found[start + len(phrase) - 1].end()]
    return None


def chosen_letter(reply: str) -> str | None:
    """That of the option which a reply to a multiple-choice question names."""
    return found[1] or found[2] if (found := _LETTER.search(reply)) else None


def first_words(text: str, count: int) -> str:
    """The text up to the end of so many words, as it is written."""
    ends = [end for _, _, end in islice(spans(text), count)]
    return text[: ends[-1]] if ends else ""


@lru_cache(maxsize=65_536)
def spelt_as_in(word: str, shown: str) -> str | None:
    """The word of `shown` that this one repeats, if any. A damaged model misspells what it echoes."""
    known = _vocabulary(shown)
    if word in known:
        return word
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=_MISSPELLING) if len(word) > 4 else []
    return nearest[0] if nearest else None


@lru_cache(maxsize=256)
def _vocabulary(text: str) -> frozenset[str]:
    return frozenset(words(text))
