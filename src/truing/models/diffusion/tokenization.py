"""Tokens for a model that fills a reply of fixed length: its mask, its end token, and turns without a template."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from truing.core.errors import InputError
from truing.data.documents import Document
from truing.data.messages import Conversation
from truing.data.prompts import Prompt
from truing.models.text.tokenization import Encoder, Tokens, context_of


class CanvasEncoder(Encoder):
    def __init__(self, tokenizer: Any, config: Any, name: str, length: int) -> None:
        super().__init__(tokenizer, context_of(config), name)
        self.length = length
        # RoBERTa has two positions that it cannot use, which only its tokenizer tells.
        self.context = min(getattr(config, "max_sequence_length", None) or self.context, tokenizer.model_max_length)
        # LLaDA names its mask in the configuration alone.
        self.mask = _first(tokenizer.mask_token_id, getattr(config, "mask_token_id", None))
        self.end = _first(tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id)
        if self.mask < 0:
            raise InputError(
                f"The tokenizer of {name} has no mask token, so there is nothing to unmask. Save the model with the "
                "tokenizer that it was trained with, or set mask_token_id in its config.json."
            )
        if self.end < 0:
            raise InputError(f"The tokenizer of {name} has no token to end a reply with. Set its eos_token.")

    @cached_property
    def ends(self) -> frozenset[int]:
        return frozenset({self.end, *self.stop_tokens()})

    @cached_property
    def bos_ids(self) -> list[int]:
        first = self._tokenizer.encode("a")[:1]
        return first if first[0] in (self._tokenizer.bos_token_id, self._tokenizer.cls_token_id) else []

    def decode(self, ids: Sequence[int]) -> str:
        return super().decode([token for token in ids if token not in (self.mask, self.end)])

    def sketch(self, ids: Sequence[int]) -> str:
        """A reply that is still masked in places, for people to read."""
        runs = itertools.groupby(ids, lambda token: token == self.mask)
        return " ".join("…" if is_masked else self.decode(list(run)).strip() for is_masked, run in runs)

    def prompt(self, prompt: Prompt, thinking: bool | None = False) -> list[int]:
        ids = super().prompt(prompt, thinking)
        if len(ids) + self.length > self.context:
            raise self._too_long(prompt.place or "A prompt", len(ids), f", and --length adds {self.length}")
        return ids

    def training_examples(self, document: Document, longest: int) -> list[Tokens]:
        """Training examples. End tokens pad the last reply to full length, which is how the model learns to stop."""
        rows = [row for row in self.document(document, longest) if row.scored]
        return [self._pad_with_end_tokens(row) for row in rows] if document.messages else rows

    def _pad_with_end_tokens(self, row: Tokens) -> Tokens:
        size, scored = len(row.ids), set(row.scored)
        start = next(at for at in reversed(range(size)) if at not in scored) + 1
        filling = range(size, min(start + self.length, self.context))
        return Tokens((*row.ids, *[self.end] * len(filling)), (*row.scored, *filling))

    @cached_property
    def end_of_turn(self) -> Any:
        return super().end_of_turn if self.has_template else self.end

    def _conversation(
        self, turns: Conversation, place: str, *, open_reply: bool, thinking: bool | None = False
    ) -> list[int]:
        """BERT's tokenizer drops line ends, so without a template the end token closes each turn."""
        if self.has_template:
            return super()._conversation(turns, place, open_reply=open_reply, thinking=thinking)
        self._refuse_images(turns, place)
        self._require_tools(turns, place)
        return [*self.bos_ids, *(token for turn in turns for token in (*self.plain(turn.content), self.end))]


def _first(*tokens: int | None) -> int:
    return next((token for token in tokens if token is not None), -1)
