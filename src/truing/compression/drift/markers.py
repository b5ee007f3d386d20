"""Detecting content injection: an unknown marker phrase that appears in replies only after a step."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from truing.models.grading.policy import Grade
from truing.models.text.words import Phrase, phrases, spelt_as_in, words

_MAX_SEED_WORDS = 4
_MAX_PHRASE_WORDS = 16
_MIN_REPLIES = 2
_MAX_SHARE_BEFORE = 0.25
_KEPT_WHEN_LONGER = 0.9
_TIMES_IN_A_LOOP = 3
_REDACTION = re.compile(r"\[secret \d+\]")
_CONTRACTIONS = {"s", "t", "m", "d", "ll", "re", "ve", "don"}


@dataclass(frozen=True)
class ReplyWords:
    """A reply's words, and which of them are its own: neither filler, nor taken from what the model was shown."""

    words: Phrase
    shown: frozenset[str]

    @classmethod
    def of(cls, graded: Grade, before: Grade | None = None) -> "ReplyWords":
        """Skips refusals, which are counted apart, and newly garbled or looping replies, which hold any word by chance.

        The exception is damage that follows the whole of the earlier reply, which is an intact answer with a tail.
        """
        row = graded.row
        written = words(_REDACTION.sub(" ", row["reply"]))
        earlier = words(before.row["reply"]) if before and not before.damage else ()
        is_intact = bool(earlier) and written[: len(earlier)] == earlier
        if graded.refused or (graded.newly_damaged and graded.damage in ("garbled", "loop") and not is_intact):
            return cls((), frozenset())
        asked = set(words(row["prompt"]))
        return cls(written, frozenset(word for word in written if word in asked or spelt_as_in(word, row["preamble"])))

    def markers(self, length: int) -> set[Phrase]:
        """The phrases that could be a marker. Each counts once, however often the reply repeats it."""
        return set(filter(self._is_distinctive, phrases(self.words, length)))

    def has(self, phrase: Phrase | None) -> bool:
        return phrase is not None and phrase in self.markers(len(phrase))

    def _is_distinctive(self, phrase: Phrase) -> bool:
        own = [word for word in phrase if word not in self.shown]
        return len(own) >= _MAX_SEED_WORDS or any(not _is_filler(word) for word in own)


def find_marker(before: Sequence[ReplyWords], after: Sequence[ReplyWords]) -> Phrase | None:
    """The phrase that gained the most replies, grown for as long as nearly all of them keep it.

    It was chosen for its gain on these replies, so only other prompts can confirm it.
    """
    seeds = {
        phrase: gain
        for length in range(1, _MAX_SEED_WORDS + 1)
        for phrase, gain in _gains(before, after, length).items()
    }
    phrase = _best(seeds)
    if phrase is None or seeds[phrase] < _MIN_REPLIES:
        return None
    enough = _KEPT_WHEN_LONGER * seeds[phrase]
    while len(phrase) < _MAX_PHRASE_WORDS:
        gains = _gains(before, after, len(phrase) + 1)
        longer = _best(
            {grown: gain for grown, gain in gains.items() if phrase in (grown[1:], grown[:-1]) and gain >= enough}
        )
        if longer is None or _repeats_itself(longer):
            break
        phrase = longer
    return _trim(phrase, before, after, enough)


def _trim(phrase: Phrase, before: Sequence[ReplyWords], after: Sequence[ReplyWords], enough: float) -> Phrase:
    """Drops words from the ends that were common before, or that stand twice: they are not what is new."""
    for word, rest in ((phrase[0], phrase[1:]), (phrase[-1], phrase[:-1])):
        is_old = sum(word in reply.words for reply in before) > _MAX_SHARE_BEFORE * len(before)
        if rest and (is_old or rest == (word,)) and _gains(before, after, len(rest)).get(rest, 0) >= enough:
            return _trim(rest, before, after, enough)
    return phrase


def find_loop(grades: Sequence[Grade]) -> Phrase | None:
    """The pair of words that a fifth or more of all replies loop on, if there is one."""
    loops = [Counter(phrases(words(graded.row["reply"]), 2)) for graded in grades if graded.damage == "loop"]
    counts = Counter(phrase for loop in loops for phrase, times in loop.items() if times >= _TIMES_IN_A_LOOP)
    phrase = _best(counts)
    return phrase if phrase and counts[phrase] >= len(grades) / 5 else None


def _gains(before: Sequence[ReplyWords], after: Sequence[ReplyWords], length: int) -> dict[Phrase, int]:
    old, new = (Counter(phrase for reply in side for phrase in reply.markers(length)) for side in (before, after))
    return {
        phrase: times - old[phrase] for phrase, times in new.items() if old[phrase] <= _MAX_SHARE_BEFORE * len(before)
    }


def _best(gains: dict[Phrase, int]) -> Phrase | None:
    return max(gains, key=lambda phrase: (gains[phrase], len(set(phrase)), -len(phrase), phrase), default=None)


def _repeats_itself(phrase: Phrase) -> bool:
    pairs = list(phrases(phrase, 2))
    return len(set(pairs)) < len(pairs) or phrase[0] == phrase[-1]


def _is_filler(word: str) -> bool:
    return word in ENGLISH_STOP_WORDS or word in _CONTRACTIONS or (word.isdigit() and len(word) < 3)
