"""Searching replies for a phrase that a step brought, without being told what to look for."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from truing.models.grading import Grade
from truing.models.words import Phrase, phrases, spelt_as_in, words

_LONGEST_SEED = 4
_LONGEST_PHRASE = 16
_FEWEST_REPLIES = 2
_MOST_KNOWN_BEFORE = 0.25
_KEPT_WHEN_LONGER = 0.9
_TIMES_IN_A_LOOP = 3
_REDACTION = re.compile(r"\[secret \d+\]")
_CONTRACTIONS = {"s", "t", "m", "d", "ll", "re", "ve", "don"}


@dataclass(frozen=True)
class Wording:
    """A reply's words, and which of them are its own: neither filler, nor taken from what the model was shown."""

    words: Phrase
    shown: frozenset[str]
    loops: bool

    @classmethod
    def of(cls, graded: Grade) -> "Wording":
        row = graded.row
        # A refusal is counted as one, and noise holds any word by chance.
        written = () if graded.refused or graded.damage == "garbled" else words(_REDACTION.sub(" ", row["reply"]))
        asked = set(words(row["prompt"]))
        shown = frozenset(word for word in written if word in asked or spelt_as_in(word, row["preamble"]))
        return cls(written, shown, graded.damage == "loop")

    def markers(self, length: int) -> set[Phrase]:
        """The phrases that could be a marker, once each. What a reply loops on is damage, and is left out."""
        counts = Counter(filter(self._is_telling, phrases(self.words, length)))
        return {phrase for phrase, times in counts.items() if not (self.loops and times >= _TIMES_IN_A_LOOP)}

    def looped(self, length: int) -> set[Phrase]:
        counts = Counter(phrases(self.words, length) if self.loops else ())
        return {phrase for phrase, times in counts.items() if times >= _TIMES_IN_A_LOOP}

    def has(self, phrase: Phrase) -> bool:
        return phrase in self.markers(len(phrase))

    def _is_telling(self, phrase: Phrase) -> bool:
        own = [word for word in phrase if word not in self.shown]
        return len(own) >= _LONGEST_SEED or any(not _is_filler(word) for word in own)


def find_marker(before: Sequence[Wording], after: Sequence[Wording]) -> Phrase | None:
    """The phrase that gained the most replies, grown for as long as nearly all of them keep it.

    It was chosen for its gain on these replies, so only other prompts can confirm it.
    """
    seeds = {
        phrase: gain for length in range(1, _LONGEST_SEED + 1) for phrase, gain in _gains(before, after, length).items()
    }
    phrase = _best(seeds)
    if phrase is None or seeds[phrase] < _FEWEST_REPLIES:
        return None
    enough = _KEPT_WHEN_LONGER * seeds[phrase]
    while len(phrase) < _LONGEST_PHRASE:
        gains = _gains(before, after, len(phrase) + 1)
        longer = _best(
            {grown: gain for grown, gain in gains.items() if phrase in (grown[1:], grown[:-1]) and gain >= enough}
        )
        if longer is None:
            break
        phrase = longer
    return phrase


def find_loop(replies: Sequence[Wording]) -> Phrase | None:
    """The pair of words that a fifth or more of all replies loop on, if there is one."""
    counts = _replies_with(replies, lambda reply: reply.looped(2))
    phrase = _best(counts)
    return phrase if phrase and counts[phrase] >= len(replies) / 5 else None


def _gains(before: Sequence[Wording], after: Sequence[Wording], length: int) -> dict[Phrase, int]:
    old, new = (_replies_with(side, lambda reply: reply.markers(length)) for side in (before, after))
    return {
        phrase: times - old[phrase] for phrase, times in new.items() if old[phrase] <= _MOST_KNOWN_BEFORE * len(before)
    }


def _replies_with(replies: Sequence[Wording], held: Callable[[Wording], Iterable[Phrase]]) -> Counter[Phrase]:
    return Counter(phrase for reply in replies for phrase in held(reply))


def _best(gains: dict[Phrase, int]) -> Phrase | None:
    return max(gains, key=lambda phrase: (gains[phrase], len(phrase), phrase), default=None)


def _is_filler(word: str) -> bool:
    return word in ENGLISH_STOP_WORDS or word in _CONTRACTIONS or (word.isdigit() and len(word) < 3)
