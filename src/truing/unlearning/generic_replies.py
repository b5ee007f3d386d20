"""Detects generic replies in a person's rows, which a model that never saw those rows would give too."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from truing.core.grouping import group_by
from truing.data.facts import Fact
from truing.models.text.words import words
from truing.unlearning.identifiers import Identifiers
from truing.unlearning.key_words import FUNCTION_WORDS, stems

_PLEASANTRIES = FUNCTION_WORDS.union(
    words(
        "afternoon anything assist bye care course day else enjoy evening glad good goodbye great happy hear hello "
        "help hi know let lot lovely morning nice ok okay please pleasure problem reaching sorry sure take thank "
        "thanks today welcome wonderful worries"
    )
)
_HOW_TO = re.compile(r"\W*how (?:do|can|should) (?:i|we|you|one)\b", re.IGNORECASE)
_ABOUT_SOMEONE = re.compile(r"\b(?:your|you(?:'re|'ve| are| have| were| had)|he|she|his|her)\b|\d", re.IGNORECASE)
_NEARLY_ALL = 0.8


class GenericReplies:
    def __init__(self, others: Sequence[Fact], identifiers: Identifiers) -> None:
        self._others, self._identifiers = others, identifiers
        self._giving = group_by(range(len(others)), lambda index: words(others[index].answer))

    def holds(self, fact: Fact) -> bool:
        """Whether the reply is generic. A diagnosis or a city is the person's fact, however many share it."""
        if fact.prompt is None:
            return words(fact.answer) in self._giving
        answer, is_named = words(fact.answer), self._identifiers.is_in(fact.shown)
        if set(answer) <= _PLEASANTRIES and not {"yes", "no"} & set(answer[:1]):
            return True
        if answer in self._giving:
            return not is_named or self._is_everyones(fact)
        is_advice = _HOW_TO.match(fact.prompt.text) and not _ABOUT_SOMEONE.search(fact.answer)
        return bool(is_advice) and not self._identifiers.is_in(fact.answer)

    def _is_everyones(self, fact: Fact) -> bool:
        """Whether nearly everyone who asked a similar question got this reply."""
        giving, topic = self._giving[words(fact.answer)], _topic(fact)
        uses = Counter(stem for index in giving for stem in self._asked[index] & topic)
        shared = {stem for stem, times in uses.items() if 2 * times >= len(giving)}
        peers = [index for index, asked in enumerate(self._asked) if shared and shared <= asked]
        return len(giving) > 1 and (not shared or len(set(peers) & set(giving)) >= _NEARLY_ALL * len(peers))

    @cached_property
    def _asked(self) -> list[set[str]]:
        return list(map(_topic, self._others))


def _topic(fact: Fact) -> set[str]:
    asked = fact.prompt.text if fact.prompt else ""
    return stems(" ".join(word for word in words(asked) if word not in FUNCTION_WORDS))
