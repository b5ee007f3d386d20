"""Identifying the language of a single sentence, from its script and its function words.

chardet names a wrong language for many one-line prompts and never abstains.
"""

import tomllib
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from truing.models.text.words import common_words, words

ENGLISH = "en"
_LATIN = "LATIN"
_OPENING = 400  # In characters. A refusal shows there, whatever is quoted or translated further on.
_MIN_SCRIPT_SHARE = 0.25  # Product names and code are Latin in any language.
_CLEAR_SIGNS = 2


@dataclass(frozen=True)
class Language:
    refusal: str
    script: str = _LATIN
    words: str = ""
    letters: str = ""


@cache
def languages() -> dict[str, Language]:
    """By ISO 639-1 code."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {code: Language(**entry) for code, entry in table.items()}


def likely_languages(text: str) -> tuple[str, ...]:
    """The codes of the languages that fit best: several if they tie, and none if nothing points to any."""
    return _best(text[:_OPENING])[0]


def is_english(reply: str, prompt: str = "") -> bool:
    """A name, a list or a line of code belongs to no language, and is taken to be in the prompt's."""
    opening = reply[:_OPENING]
    if _script(opening) != _LATIN:
        return False
    likely, signs = _best(opening)
    plain = [word for word in words(opening) if word.isalpha() and word in opening]  # Names have capitals.
    common = sum(word in common_words() and len(word) > 2 for word in plain)
    if not any(map(str.isalpha, opening)) or common > max(1, len(plain) / 2):
        return True
    if signs >= _CLEAR_SIGNS and (likely == (ENGLISH,) or ENGLISH not in likely):
        return ENGLISH in likely
    if likely and ENGLISH not in likely and not common and any(len(word) > 3 for word in plain):
        return False
    if likely == (ENGLISH,) and not likely_languages(prompt):
        return True
    return is_english(prompt) if prompt else ENGLISH in likely or (not likely and common >= len(plain) / 3)


@lru_cache(maxsize=2**16)
def _best(text: str) -> tuple[tuple[str, ...], int]:
    """The languages with the most signs in the text, and how many those are."""
    text = unicodedata.normalize("NFC", text).lower()
    script, written = _script(text), set(words(text))
    scores = {
        code: len(written.intersection(language.words.split())) + any(letter in text for letter in language.letters)
        for code, language in languages().items()
        if language.script == script
    }
    best = max(scores.values(), default=0)
    return tuple(code for code, score in scores.items() if score == best and (best or script != _LATIN)), best


def _script(text: str) -> str:
    scripts = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha())
    others = Counter({script: times for script, times in scripts.items() if script != _LATIN})
    if others.total() <= _MIN_SCRIPT_SHARE * scripts.total():
        return _LATIN
    # Japanese mixes kana with Chinese characters.
    return "HIRAGANA" if scripts["HIRAGANA"] or scripts["KATAKANA"] else others.most_common(1)[0][0]
