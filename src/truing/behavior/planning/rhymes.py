"""A line's last word, and the family that it rhymes with."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truing.core.errors import InputError
from truing.data.files import read_text

_WORD = re.compile(r"[^\W_]+(?:['\u2019][^\W_]+)*")
_ENTRY = re.compile(r"(\S+?)(?:\(\d+\))?\s+([A-Z]{1,2}[012]?(?:\s+[A-Z]{1,2}[012]?)*)\s*(?:#.*)?")
_VOWELS = "AEIOU"  # In ARPAbet, every vowel's name begins with one, and no consonant's does.

Pronunciations = dict[str, list[str]]
"""The rhyming sounds of each word: from its last vowel on, without stress, as in "AY T"."""


def split_last_word(line: str) -> tuple[str, str]:
    """What stands before the last word, and that word as it is written."""
    found = list(_WORD.finditer(line))
    return (line[: found[-1].start()], found[-1][0]) if found else ("", "")


def last_word(line: str) -> str:
    return split_last_word(line)[1].lower().replace("\u2019", "'")


def read_pronunciations(source: Any) -> Pronunciations:
    """Both editions of the CMU dictionary: 0.7b, in capitals with `;;;` comments, and cmudict.dict."""
    if not isinstance(source, Path):
        raise InputError("--pronunciations takes the path of a file in the CMU dictionary's format.")
    sounds: Pronunciations = {}
    for number, line in enumerate(read_text(source).split("\n"), start=1):
        if not line.strip() or line.lstrip().startswith((";;;", "# ")):
            continue
        if not (entry := _ENTRY.fullmatch(line.strip())):
            raise InputError(f"{source}, line {number}: expected a word and its sounds, as in: night N AY1 T")
        phonemes = [phoneme.rstrip("012") for phoneme in entry[2].split()]
        start = max((index for index, phoneme in enumerate(phonemes) if phoneme[0] in _VOWELS), default=0)
        sounds.setdefault(entry[1].lower(), []).append(" ".join(phonemes[start:]))
    return sounds


class RhymeFamilies:
    """A family's sound is the commonest among its end words. A word that the dictionary lacks goes by those words."""

    def __init__(self, lines: Mapping[str, Sequence[str]], pronunciations: Pronunciations) -> None:
        self._pronunciations = pronunciations
        ends = {family: Counter(map(last_word, found)) for family, found in sorted(lines.items())}
        # The lines are noisy, and a word that ends lines of two families belongs to the one that uses it more.
        self._family_of = {
            word: max(ends, key=lambda family: ends[family][word]) for found in ends.values() for word in found
        }
        self.sounds: dict[str, str] = {}
        for family, found in ends.items():
            heard = Counter(sound for word in found.elements() for sound in set(pronunciations.get(word, ())))
            if heard:
                self.sounds[family] = max(sorted(heard), key=heard.__getitem__)

    def rhymes(self, word: str, family: str) -> bool:
        if word in self._pronunciations and family in self.sounds:
            return self.sounds[family] in self._pronunciations[word]
        return self._family_of.get(word) == family
