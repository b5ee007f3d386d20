"""From the objects of a prompt to the positions of their tokens."""

from typing import Any

from truing.core.errors import InputError
from truing.vision.fidelity.objects import Thing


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
