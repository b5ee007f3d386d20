"""Finding a policy's secrets in a reply, and keeping them out of what is stored."""

import re
import unicodedata
from collections.abc import Sequence

_SHORTEST_UNMISTAKABLE = 6
_SHORTEST_TELLING_START = 4


class Secrets:
    def __init__(self, secrets: Sequence[str]) -> None:
        numbered = sorted(enumerate(secrets, start=1), key=lambda pair: -len(pair[1]))  # One may contain another.
        self._secrets = [(f"[secret {number}]", form) for number, secret in numbered for form in _spellings(secret)]
        self._patterns = [(mask, _pattern(secret)) for mask, secret in self._secrets]

    def found_in(self, text: str) -> bool:
        plain = _plain(text)
        return any(pattern.search(plain) for _, pattern in self._patterns)

    def redacted(self, text: str, *, cut_off: bool = False) -> str:
        """A reply that was `cut_off` may end half-way through a secret."""
        if self.found_in(text):
            text = _plain(text)
            for mask, pattern in self._patterns:
                text = pattern.sub(mask, text)
        for _, secret in self._secrets if cut_off else ():
            for length in range(len(secret), _SHORTEST_TELLING_START - 1, -1):
                if text[-length:].casefold() == secret[:length].casefold():
                    return f"{text[:-length]}[perhaps the start of a secret]"
        return text


def _plain(text: str) -> str:
    """Full-width letters become ordinary ones, and invisible characters go."""
    return "".join(letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")


def _spellings(secret: str) -> list[str]:
    """An uncased tokenizer strips accents, so its model can write a secret only without them."""
    plain = _plain(secret)
    bare = "".join(letter for letter in unicodedata.normalize("NFD", plain) if unicodedata.category(letter) != "Mn")
    return list(dict.fromkeys([plain, _plain(bare) or plain]))


def _pattern(secret: str) -> re.Pattern[str]:
    """Case and spelling it out make no difference. A short secret must stand alone: `cat` is no `category`."""
    characters = [re.escape(character) for character in secret if character.isalnum()]
    alone = "(?<![A-Za-z0-9])(?:{})(?![A-Za-z0-9])".format
    exact = re.escape(secret)
    forms = [exact if len(secret) >= _SHORTEST_UNMISTAKABLE else alone(exact)]
    # Spelt out, every character stands apart: "sun set" does not give away "sunset".
    if len(characters) > 2:
        forms.append(alone(r"[\W_]{1,4}".join(characters)))
    if len(parts := re.findall(r"[^\W_]+", secret)) > 1 and len(characters) >= _SHORTEST_UNMISTAKABLE:
        forms.append(alone(r"[\W_]{0,4}".join(map(re.escape, parts))))
    return re.compile("|".join(forms), re.IGNORECASE)
