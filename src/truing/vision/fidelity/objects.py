"""The objects that a prompt names. Where none are given, they are its noun phrases, found by English word lists."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from truing.core.errors import InputError

_WORD = re.compile(r"[^\W_]+(?:[-'\u2019][^\W_]+)*|[^\w\s]")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SINGULAR = _words("a an one another each every")
_DETERMINERS = _SINGULAR | _words(
    "the some any many several few both all no this these those my your his her its our their two three four five six "
    "seven eight nine ten eleven twelve"
)
_CONNECTIVES = _words(
    "and or but nor of in on at to by for from with without within into onto over under underneath above below beneath "
    "beside besides between behind near nearby next inside outside around through across along against among amid atop "
    "toward towards up down off out during after before past like as than while when where which who whose that there "
    "it he she they we you i him them is are was were be being been has have had does do not very together made full"
)
_NOUNS_IN_ING = _words(
    "building ceiling clothing duckling dumpling earring evening king lightning morning pudding railing ring sibling "
    "spring sapling seedling stocking string swing thing viking wedding wing"
)
_NOUNS_IN_ED_OR_LY = _words("bed shed sled seed steed weed moped butterfly dragonfly firefly fly lily jelly family")
_COMPOUNDS_IN_ING = _words("dining parking swimming living sewing washing frying rocking shopping sleeping fishing")
_OTHER_PLURALS = _words("people children men women mice geese")
# Words for the picture itself, its style, or a place in it.
_NO_OBJECTS = _words(
    "photo photograph photography picture image painting drawing illustration sketch portrait render rendering shot "
    "view close-up closeup scene style art artwork quality resolution detail details focus light lighting masterpiece "
    "background foreground front top bottom side middle center centre left right pair group couple other hd hdr uhd "
    "realistic photorealistic hyperrealistic cinematic intricate elegant beautiful sharp smooth vibrant colorful "
    "colors colours bokeh watercolor watercolour artstation engine octane lens field depth canvas day night "
    "red orange yellow green blue purple pink brown black white grey gray"
)
# Such words are things too, where they follow one of these.
_OBJECTS_AFTER = {
    "light": _words("traffic street"),
    "engine": _words("fire steam"),
    "orange": _DETERMINERS,
}


@dataclass(frozen=True)
class NamedObject:
    name: str
    """The phrase that an image is scored against."""
    start: int
    end: int
    """Where the words lie whose attention makes its mask."""


def find_objects(prompt: str, given: Sequence[str] | None = None) -> list[NamedObject]:
    """A given object's mask follows all its words, and an extracted one's its last word, the noun."""
    if given is not None:
        return [_located(name, prompt) for name in given]
    phrases = (_without_trailing_modifiers(phrase) for phrase in _noun_phrases(list(_WORD.finditer(prompt))))
    return [
        NamedObject(prompt[phrase[0].start() : phrase[-1].end()], *phrase[-1].span())
        for phrase in phrases
        if phrase and _is_object(phrase[-1], prompt)
    ]


def tokens_of(tokenizer: Any, prompt: str, objects: list[NamedObject], *, required: bool) -> list[list[int]]:
    limit = tokenizer.model_max_length
    spans = tokenizer(prompt, truncation=True, max_length=limit, return_offsets_mapping=True)["offset_mapping"]
    tokens = [[at for at, (start, end) in enumerate(spans) if start < one.end and end > one.start] for one in objects]
    if required and not all(tokens):
        raise InputError(
            f"The object {objects[tokens.index([])].name!r} lies beyond the {limit} tokens that the pipeline reads. "
            "Shorten the prompt, or name the object earlier."
        )
    return tokens


def _is_object(noun: re.Match[str], prompt: str) -> bool:
    word, before = noun[0].lower(), prompt[: noun.start()].lower().split()[-1:]
    return word not in _NO_OBJECTS or not _OBJECTS_AFTER.get(word, frozenset()).isdisjoint(before)


def _located(name: str, prompt: str) -> NamedObject:
    words = r"\s+".join(map(re.escape, name.split()))
    # Scripts without spaces have no edges between their words.
    found = words and re.search(rf"(?<![a-z\d\xe0-\u052f]){words}(?![a-z\d\xe0-\u052f])", prompt, re.IGNORECASE)
    if not found:
        raise InputError(f"The object {name!r} is not in the prompt {prompt!r:.100}. Spell it as the prompt does.")
    return NamedObject(found[0], *found.span())


def _noun_phrases(words: list[re.Match[str]]) -> Iterator[list[re.Match[str]]]:
    texts = [word[0].lower() for word in words]
    phrase: list[re.Match[str]] = []
    opener = ""
    for word, text, following in zip(words, texts, [*texts[1:], ""], strict=False):
        is_break = text in _DETERMINERS or text in _CONNECTIVES or not text[0].isalpha()
        if is_break or _is_verb(text, phrase[-1][0].lower() if phrase else "", opener, following):
            yield phrase
            phrase, opener = [], text if is_break else "verb"
        else:
            phrase.append(word)
    yield phrase


def _is_verb(word: str, before: str, opener: str, following: str) -> bool:
    """Whether the word ends a phrase, in which `before` is the last so far, by saying what the thing does."""
    if word in _COMPOUNDS_IN_ING and following.isalpha() and following not in _DETERMINERS | _CONNECTIVES:
        return False  # As in "a small parking meter".
    if word.endswith("ing") and word not in _NOUNS_IN_ING and word not in _NO_OBJECTS:
        return bool(before) or opener not in _DETERMINERS  # As against "a smiling cat".
    if not before:
        return following in _DETERMINERS
    follows_plural = _is_plural(before) or before in _OTHER_PLURALS
    return following in _DETERMINERS or follows_plural or (opener in _SINGULAR and _is_plural(word))


def _is_plural(word: str) -> bool:
    return bool(re.search(r"[^siu'\u2019]s$", word)) and word not in ("sports", "christmas", "lens", "canvas", "gas")


def _without_trailing_modifiers(phrase: list[re.Match[str]]) -> list[re.Match[str]]:
    while phrase and (last := phrase[-1][0].lower()).endswith(("ed", "ly")) and last not in _NOUNS_IN_ED_OR_LY:
        phrase = phrase[:-1]
    return phrase
