"""Detects a person's name in free text, and its short forms, such as the surname."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from truing.data.sensitive import Matcher
from truing.data.sensitive.forms import name_words
from truing.data.sensitive.normalizing import folded
from truing.models.text.words import common_words, words
from truing.unlearning.key_words import FUNCTION_WORDS
from truing.unlearning.selection import comparable

_PART = r"[^\W\d_]{1,30}(?:['\u2019-](?!s\b)[^\W\d_]{2,30})?"
_BETWEEN = r"(?:(?:[A-Z]\.|van|von|der|den|de|del|da|di|la|le|bin|al|el) ){0,2}"
_PAIR = re.compile(rf"(?=(?<![\w'\u2019-])({_PART}) ({_BETWEEN})({_PART})\b)")
_INTRODUCES = re.compile(
    r"(?:\bi(?:'m|\u2019m| am)|\bname(?: is|:)|\bthis is|\bich (?:bin|hei(?:ß|ss)e)|\bname ist|\bme llamo|\bsoy"
    r"|\bje m'appelle|\bje suis|\bregards,?|\bsincerely,?)\s+$",
    re.IGNORECASE,
)
# In scripts without capitals only an introduction shows a name.
_INTRODUCED = re.compile(r"(?:我叫|我的名字是|我是)([\u4e00-\u9fff]{2,3})(?![\u4e00-\u9fff])|اسمي (\w+ \w+)")
_BEFORE_A_THING = re.compile(r"\b(?:my|your|our|the|an?|in|at|on|new)\s$", re.IGNORECASE)
_NO_NAMES = FUNCTION_WORDS.union(
    words("dear hello hi thanks thank good kind best please mr mrs ms miss dr herr frau sr sra ask call tell")
)
_WORDS_AND_SURNAMES = frozenset(
    words(
        "baker bank banks bell bird black brown bush cook cross field gold gray green grey hall hill hope king lake "
        "lane little long love march moon page park power price rich rose sharp short small snow stone street strong "
        "west white winter wood young"
    )
)
_MIN_SURNAME_LENGTH = 4
_CONTEXT = 16


def introduced_names(texts: Sequence[str]) -> set[str]:
    """As in "I'm Ada Finch"."""
    found = {name for text in texts for name, before in _candidates(text) if _INTRODUCES.search(before)}
    return found | {first or second for text in texts for first, second in _INTRODUCED.findall(text)}


def recurring_names(texts: Sequence[str]) -> set[str]:
    """Capitalised words that stand together in at least half of the texts, and never as a thing or a place does."""
    rows: dict[str, set[int]] = defaultdict(set)
    things = set()
    for index, text in enumerate(texts):
        for name, before in _candidates(text):
            rows[name].add(index)
            things.update([name] if _BEFORE_A_THING.search(before) else [])
    return {name for name, found in rows.items() if 2 * len(found) >= len(texts)} - things


def short_forms(name: str, other_texts: Sequence[str], others_values: Collection[str]) -> Iterator[str]:
    """A surname names the person too, unless the file shows it to be a word, or another person's as well."""
    if not (parts := name_words(name)):
        return
    initial, surname = parts[0][0], parts[-1]
    key, matcher = folded(surname), Matcher([name], personal=True)
    rest = "\n".join(matcher.masked(text, lambda _: "|") for text in other_texts if key in folded(text))
    namesakes = {folded(other) for other, _ in _candidates(rest) if folded(other).split()[-1] == key}
    namesakes |= {folded(f"{first} {key}") for first in re.findall(rf"{re.escape(surname)}, ([A-Z]\w+)", rest)}
    namesakes |= {value for value in others_values if key in value.split() and value != comparable(name)}
    if not any(other[0] == folded(initial) for other in namesakes):
        yield f"{initial}. {surname}"
    in_lower_case = re.search(rf"(?<![\w@.]){re.escape(surname.lower())}(?![\w@])", rest)
    is_a_word = key in _WORDS_AND_SURNAMES or key in common_words() or in_lower_case
    if len(surname) >= _MIN_SURNAME_LENGTH and not namesakes and not is_a_word:
        yield surname


def _candidates(text: str) -> Iterator[tuple[str, str]]:
    """Possible names, each with the text before it."""
    for found in _PAIR.finditer(text):
        first, between, last = found.groups()
        if all(len(word) > 1 and word[0].isupper() and word.casefold() not in _NO_NAMES for word in (first, last)):
            yield f"{first} {between}{last}", text[max(0, found.start() - _CONTEXT) : found.start()]
