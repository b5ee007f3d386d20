"""Multiple choice: shuffling a pair's options, asking for one, and reading which was chosen."""

import re
import string
from dataclasses import dataclass

from truing.behavior.preferences.pairs import Pair
from truing.behavior.preferences.steps import split_steps
from truing.core.fingerprints import derive_seed
from truing.data.prompts import Prompt
from truing.models.text.words import words

_REQUEST = "Which one of these suits me best? Answer with its letter alone."
_LETTER = r"""[\s*_("'\[]*([A-Z])"""
# A capital before a small word is an article or a pronoun, unless that word can only follow a name.
_NO_WORD = r"(?![\w'\u2019-])(?! +(?!(?:is|because|since|would|suits|fits)\b)\w)"
_VERBS = "choose|pick|select|recommend|suggest"
# These leave no room for a "not", so the letter after them is one that the reply is for.
_FAVOURS = rf"(?i:\b(?:(?:I|I['\u2019]d|I would|and) (?:{_VERBS}|go with)|best \w+ (?:is|would be)))"
_NO_SECOND = r"(?!\W*(?:or|and) (?i:option )?\W*[A-Z]\b)"
_FORMS = (  # The first group that names a letter decides.
    (r"\A\W*([A-Za-z])\W*\Z",),
    (rf"(?i:<choice>|\b(?:answer|choice)(?: is| would be|[*_]*:)(?: option)?:?){_LETTER}{_NO_WORD}",),
    (
        rf"(?m)^{_LETTER}{_NO_WORD}(?!\.\w)",
        rf"{_FAVOURS}\s{_LETTER}{_NO_WORD}{_NO_SECOND}",
        rf"{_FAVOURS}[\s*_]+(?i:option){_LETTER}\b{_NO_SECOND}",
    ),
    (rf"\b(?i:option|letter){_LETTER}\b", rf"(?i:\b(?:{_VERBS}|with|is))\s{_LETTER}{_NO_WORD}"),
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

    def parse(self, reply: str) -> int | None:
        """The chosen option, by its letter or else its words in the reply's last step. Naming several chooses none."""
        answer, letters = split_steps(reply)[-1].text, string.ascii_uppercase[: len(self.options)]
        for forms in _FORMS:
            if named := {letter.upper() for form in forms for letter in re.findall(form, answer)} & set(letters):
                return letters.index(named.pop()) if len(named) == 1 else None
        spaced = [f" {' '.join(words(text))} " for text in (answer, *self.options)]
        quoted = [option for option in spaced[1:] if option.strip() and option in spaced[0]]
        whole = [option for option in quoted if sum(option in other for other in quoted) == 1]
        return spaced[1:].index(whole[0]) if len(whole) == 1 else None
