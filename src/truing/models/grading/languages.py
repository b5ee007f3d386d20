"""Identifying the language of a single sentence, from its script and its function words.

chardet, which `drift` uses on whole replies, names a wrong language for many one-line prompts and never abstains.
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
_MIN_COMMON_SHARE = 0.3
_MAX_WORDS_OF_A_TERM = 3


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


@lru_cache(maxsize=2**16)
def likely_languages(text: str) -> tuple[str, ...]:
    """The codes of the languages that fit best: several if they tie, and none if nothing points to any."""
    text = unicodedata.normalize("NFC", text[:_OPENING]).lower()
    script, written = _script(text), set(words(text))
    scores = {
        code: len(written.intersection(language.words.split())) + any(letter in text for letter in language.letters)
        for code, language in languages().items()
        if language.script == script
    }
    best = max(scores.values(), default=0)
    return tuple(code for code, score in scores.items() if score == best and (best or script != _LATIN))


def is_english(reply: str, prompt: str = "") -> bool:
    """A name, a number or a term belongs to no language, and is taken to be in the prompt's."""
    opening = reply[:_OPENING]
    if _script(opening) != _LATIN:
        return False
    likely = likely_languages(opening)
    # A capital marks a name as often as not.
    plain = [word for word in words(opening) if word.isalpha() and word in opening]
    common = sum(word in common_words() and len(word) > 2 for word in plain)
    if not any(map(str.isalpha, opening)) or (common > len(plain) / 2 and common > 1):
        return True
    if likely and ENGLISH not in likely:
        return False
    if len(plain) > _MAX_WORDS_OF_A_TERM:
        return common >= _MIN_COMMON_SHARE * len(plain) or (likely == (ENGLISH,) and common > 0)
    return likely == (ENGLISH,) or not prompt or is_english(prompt)


def _script(text: str) -> str:
    scripts = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha())
    others = Counter({script: times for script, times in scripts.items() if script != _LATIN})
    if others.total() <= _MIN_SCRIPT_SHARE * scripts.total():
        return _LATIN
    # Japanese mixes kana with Chinese characters.
    return "HIRAGANA" if scripts["HIRAGANA"] or scripts["KATAKANA"] else others.most_common(1)[0][0]
