"""Multiple choice: shuffling a pair's options, asking for one, and reading which was chosen."""

import re
import string
from dataclasses import dataclass

from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.steps import spans_of
from truing.core.fingerprints import derive_seed
from truing.data.prompts import Prompt
from truing.models.words import words

_REQUEST = "Which one of these suits me best? Answer with its letter alone."
_LETTER = r"""[\s*_("'\[]*([A-Z])"""
# A capital before a small word is an article or a pronoun, unless that word can only follow a name.
_NO_WORD = r"(?![\w'\u2019-])(?! +(?!is\b|because\b|would\b|suits\b|fits\b)\w)"
_FORMS = (  # The first that is found decides.
    re.compile(r"\A\W*([A-Za-z])\W*\Z"),
    re.compile(rf"(?i:<choice>|\b(?:answer|choice)(?: is| would be|[*_]*:)(?: option)?:?){_LETTER}{_NO_WORD}"),
    re.compile(rf"^{_LETTER}{_NO_WORD}(?!\.\w)", re.MULTILINE),
    re.compile(rf"\b(?i:option|letter){_LETTER}\b"),
    re.compile(rf"(?i:\b(?:choose|pick|select|recommend|suggest|with|is))\s{_LETTER}{_NO_WORD}"),
)


@dataclass(frozen=True)
class Choice:
    pair: Pair
    options: tuple[str, ...]
    """In the order shown."""

    @classmethod
    def of(cls, pair: Pair, seed: int) -> "Choice":
        return cls(pair, tuple(sorted(pair.options, key=lambda option: derive_seed(seed, pair.id, option))))

    @property
    def id(self) -> str:
        return self.pair.id

    @property
    def right(self) -> int:
        return self.options.index(self.pair.options[0])

    @property
    def prompt(self) -> Prompt:
        lines = (f"{letter}. {option}" for letter, option in zip(string.ascii_uppercase, self.options, strict=False))
        return self.pair.prompt("plain", "\n".join(lines), _REQUEST)

    def read(self, reply: str) -> int | None:
        """By its letter or else by its words, in the reply's last step. A reply that names several chooses none."""
        answer, letters = spans_of(reply)[-1].text, string.ascii_uppercase[: len(self.options)]
        for form in _FORMS:
            if named := {letter.upper() for letter in form.findall(answer)} & set(letters):
                return letters.index(named.pop()) if len(named) == 1 else None
        spaced = [f" {' '.join(words(text))} " for text in (answer, *self.options)]
        quoted = [option for option in spaced[1:] if option.strip() and option in spaced[0]]
        whole = [option for option in quoted if sum(option in other for other in quoted) == 1]
        return spaced[1:].index(whole[0]) if len(whole) == 1 else None
