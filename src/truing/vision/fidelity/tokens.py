"""From the objects of a prompt to the positions of their tokens."""

from collections.abc import Mapping
from typing import Any

from truing.core.errors import InputError
from truing.vision.fidelity.masks import Words
from truing.vision.fidelity.objects import Thing, things_in


def words_of(pipeline: Any, prompt: str, given: Any, strength: float) -> Words:
    """`given` is None, a name, names, or a strength by name. A picked object beyond the context is left out."""
    tokenizer = pipeline.tokenizer
    prompt = pipeline.maybe_convert_prompt(prompt, tokenizer)  # A learnt concept may stand for several tokens.
    names = None if given is None else [given] if isinstance(given, str) else list(given)
    strengths = list(given.values()) if isinstance(given, Mapping) else []
    if not all(isinstance(name, str) for name in names or ()):
        raise InputError(f"The objects {given!r:.80} are not words. Give a list of them, or a strength for each.")
    if not all(isinstance(one, int | float) and 0 <= one <= 1 for one in strengths):
        raise InputError(f"The strengths in {given!r:.80} must lie between 0 and 1.")
    things = things_in(prompt, names)
    tokens = tokens_of(tokenizer, prompt, things, required=names is not None)
    return [(own, float(one)) for own, one in zip(tokens, strengths or [strength] * len(things), strict=True) if own]


def tokens_of(tokenizer: Any, prompt: str, things: list[Thing], *, required: bool) -> list[list[int]]:
    limit = tokenizer.model_max_length
    spans = tokenizer(prompt, truncation=True, max_length=limit, return_offsets_mapping=True)["offset_mapping"]
    tokens = [[at for at, (start, end) in enumerate(spans) if start < one.end and end > one.start] for one in things]
    if required and not all(tokens):
        raise InputError(
            f"The object {things[tokens.index([])].name!r} lies beyond the {limit} tokens that the pipeline reads. "
            "Shorten the prompt, or name the object earlier."
        )
    return tokens
