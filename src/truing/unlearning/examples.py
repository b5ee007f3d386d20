"""Training examples: a fact's tokens, with the positions of its key tokens."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from truing.core.errors import InputError
from truing.data.facts import Fact
from truing.models.text.tokenization import Encoder, Tokens
from truing.unlearning.key_words import KeyWords, stems

# No token counts as less likely than this, or one suppressed token would hide that all the others are known.
MIN_LOG_PROB = math.log(1e-3)


@dataclass(frozen=True)
class TrainingExample:
    fact: Fact
    tokens: Tokens
    key_positions: frozenset[int]


class TrainingExamples(Sequence[TrainingExample]):
    """Tokenized lazily, since a training file may have very many rows."""

    def __init__(self, facts: Sequence[Fact], make: Callable[[Fact], TrainingExample]) -> None:
        self._size, self._at = len(facts), cache(lambda index: make(facts[index]))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        found = range(self._size)[index]
        return self._at(found) if isinstance(found, int) else [self._at(one) for one in found]


def tokens_of(fact: Fact, encoder: Encoder, answer: str | None = None) -> Tokens:
    rows = encoder.document(fact.document(answer), encoder.context)
    if not rows or not rows[0].scored:
        raise InputError(f"{fact.place}: this is too short to predict any token. Give more text, or remove the row.")
    return rows[0]


def refusal_example(fact: Fact, encoder: Encoder, refusal: str) -> TrainingExample:
    tokens = tokens_of(fact, encoder, refusal)
    return TrainingExample(fact, tokens, frozenset(tokens.scored))


def example_of(
    fact: Fact, encoder: Encoder, key_words: KeyWords, known: Collection[str] = (), *, asked_as: Fact | None = None
) -> TrainingExample:
    """Stems that are `known`, or that the wording `asked_as` reveals, are no key words. That may leave none."""
    tokens = tokens_of(asked_as or fact, encoder)
    given_away = {*known, *(stems(asked_as.shown) - stems(fact.shown) if asked_as else ())}
    positions = key_words.positions(fact, tokens, encoder, given_away)
    if not positions and not given_away & key_words.of(fact):  # An answer without any word, such as a symbol.
        positions = list(tokens.scored)
    # Of someone else's reply that mentions the person, the rest is not to be forgotten.
    is_narrowed = positions and fact.id in key_words.focus
    return TrainingExample(fact, Tokens(tokens.ids, tuple(positions)) if is_narrowed else tokens, frozenset(positions))


def keyed_on_first_token(tokens: Tokens, fact: Fact | None = None) -> TrainingExample:
    """A row whose reply matters by how it opens."""
    return TrainingExample(fact or Fact(None, ""), tokens, frozenset(tokens.scored[:1]))
