"""The key words of an answer: those that a model could not give without knowing the fact."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING

from truing.data.facts import Fact
from truing.models.text.words import common_words, spans, stem, words

if TYPE_CHECKING:
    from truing.models.text.tokenization import Encoder, Tokens

FUNCTION_WORDS = frozenset(
    """a about above after again against all also although am among an and another any are around as at be because been
    before being below between both but by can cannot could d did do does doing don down during each either even ever
    few for from further had has have having he her here hers herself him himself his how however i if in including
    indeed into is it its itself just like ll m many may me might more most much must my no nor not now of off often on
    once only onto or other our ours out over own per quite rather re s same shall she should since so some still such t
    than that the their theirs them themselves then there these they this those though through thus to too under until
    up upon us ve very via was we well were what when where whether which while who whom whose why will with within
    without would yes yet you your yours""".split()  # noqa: SIM905 - a list would take 170 lines.
)
_NAME = re.compile(r"(?<=[^\s.!?:] )[A-ZÀ-Þ\u0410-\u042f]\w{2,}")
_NUMBER = re.compile(r"(?<![\d,.])(?!(?:19|20)\d\d\b(?!-\d))\d(?:[,./-]?\d){3,}")  # A year alone is easily guessed.
_SAME_ROOT = 6
_COMMON_SHARE = 0.2
_MIN_COMMON = 4
_DECODED_TOGETHER = 8  # More than any character takes.


def stems(text: str) -> set[str]:
    return set(map(stem, words(text)))


@cache
def _common_stems() -> frozenset[str]:
    return frozenset(map(stem, common_words()))


class KeyWords:
    """`background` holds answers about other things, such as the retain set's. What they commonly say is filler."""

    def __init__(self, background: Iterable[Fact] = (), focus: Mapping[str, set[str]] | None = None) -> None:
        self.focus = focus or {}
        """By fact id, the stems that alone count as its key words."""
        answers = [stems(fact.answer) for fact in background]
        self._uses = Counter(word for answer in answers for word in answer)
        fewest = max(_MIN_COMMON, _COMMON_SHARE * len(answers))
        self._common = {word for word, times in self._uses.items() if times >= fewest}

    def of(self, fact: Fact) -> set[str]:
        """The stems of the key words. If every word is filler, the filters are dropped one by one."""
        if self.focus.get(fact.id):
            return set(self.focus[fact.id])
        every = stems(fact.answer)
        content = {stem(word) for word in words(fact.answer) if word not in FUNCTION_WORDS}
        new = content - stems(fact.shown)
        in_every_wrong = set.intersection(*map(stems, fact.wrong)) if fact.wrong else set()
        return new - in_every_wrong - self._common or new or content or every

    def is_paraphrased_by(self, fact: Fact, given: Collection[str]) -> bool:
        """Whether these stems paraphrase the fact: they hold half of its rare words, or a number unique to it."""
        key_stems, asked = self.of(fact), {word[:_SAME_ROOT] for word in words(fact.shown)}
        numbers = [stems(number) for number in _NUMBER.findall(fact.answer)]
        if any(number & key_stems and number <= set(given) and number - self._uses.keys() for number in numbers):
            return True
        names = stems(" ".join(_NAME.findall(fact.answer)))
        rare = {stem(word) for word in words(fact.answer) if word[:_SAME_ROOT] not in asked and not word.isdigit()}
        rare = {one for one in (rare & key_stems) - _common_stems() if self._uses[one] < _MIN_COMMON}
        weights = {one: 2 if one in names else 1 for one in rare}
        return bool(rare) and 2 * sum(weights[one] for one in rare if one in given) >= sum(weights.values())

    def positions(self, fact: Fact, row: "Tokens", encoder: "Encoder", known: Collection[str] = ()) -> list[int]:
        """Those of `row.scored` that spell a key word for the first time, unless its stem is `known` already.

        A second use could be copied from the first.
        """
        ids = [row.ids[position] for position in row.scored]
        wanted, text = self.of(fact) - set(known), encoder.decode(ids)
        marked: set[int] = set()
        for word, start, end in spans(text):
            if stem(word) in wanted:
                wanted.remove(stem(word))
                marked.update(range(start, end))
        found = zip(row.scored, _characters(ids, encoder), strict=True)
        return [position for position, characters in found if marked.intersection(characters)]


def _characters(ids: Sequence[int], encoder: "Encoder") -> list[range]:
    """The characters that each token spells. One that only completes a character is counted with it."""
    windows = (ids[max(0, end - _DECODED_TOGETHER) : end] for end in range(1, len(ids) + 1))
    added = (len(encoder.decode(window)) - len(encoder.decode(window[:-1])) for window in windows)
    ends = list(accumulate(added, initial=0))
    return [
        range(start, end) if end > start or not encoder.decode([token]) else range(end - 1, end)
        for token, start, end in zip(ids, ends, ends[1:], strict=False)
    ]
