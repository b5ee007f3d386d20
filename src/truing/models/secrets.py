"""Finding a policy's secrets in a reply, and keeping them out of what is stored."""

import re
import unicodedata
from collections.abc import Sequence

_SHORTEST_UNMISTAKABLE = 6


class Secrets:
    def __init__(self, secrets: Sequence[str]) -> None:
        numbered = sorted(enumerate(secrets, start=1), key=lambda pair: -len(pair[1]))  # One may contain another.
        self._patterns = {f"[secret {number}]": _pattern(_plain(secret)) for number, secret in numbered}

    def found_in(self, text: str) -> bool:
        plain = _plain(text)
        return any(pattern.search(plain) for pattern in self._patterns.values())

    def redacted(self, text: str) -> str:
        if not self.found_in(text):
            return text
        text = _plain(text)
        for mask, pattern in self._patterns.items():
            text = pattern.sub(mask, text)
        return text


def _plain(text: str) -> str:
    """Full-width letters become ordinary ones, and invisible characters go."""
    return "".join(letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")


def _pattern(secret: str) -> re.Pattern[str]:
    """Case and spelling it out make no difference. A short secret must stand alone: `cat` is no `category`."""
    characters = [re.escape(character) for character in secret if character.isalnum()]
    alone = "(?<![A-Za-z0-9])(?:{})(?![A-Za-z0-9])".format
    exact = re.escape(secret)
    forms = [exact if len(secret) >= _SHORTEST_UNMISTAKABLE else alone(exact)]
    if len(characters) >= _SHORTEST_UNMISTAKABLE:
        forms.append(alone(r"[\W_]{0,4}".join(characters)))
    elif len(characters) > 2:  # Every character apart, or "the pen" would give away "thepe".
        forms.append(alone(r"[\W_]{1,4}".join(characters)))
    return re.compile("|".join(forms), re.IGNORECASE)
