"""The seam between a model and whatever runs it. A backend opens a `ModelRef` as an `Engine`. Imports no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from truing.core.subjects import Capability, Work
from truing.models.ref import ModelRef
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens

Network = Any
"""A transformers model with its head, or the plain module of a classifier."""


@dataclass
class Generation:
    """The tokens generated after one prompt."""

    budget: int
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    """Whether the model ended the reply itself."""
    log_probs: list[float] = field(default_factory=list)
    stop: int | None = None
    """The stop token with which it did. That has a log-probability, and is not among `tokens`."""
    hidden: list[Any] = field(default_factory=list, compare=False, repr=False)
    """On request, the last hidden state behind each token that was computed, and was the model's only first choice."""

    @property
    def written(self) -> list[int]:
        """With the stop token."""
        return [*self.tokens, *([] if self.stop is None else [self.stop])]

    @property
    def is_open(self) -> bool:
        return not self.finished and self.remaining > 0

    @property
    def remaining(self) -> int:
        return self.budget - len(self.tokens)

    @property
    def mean_log_prob(self) -> float:
        return sum(self.log_probs) / len(self.log_probs) if self.log_probs else math.nan


Continuation = Sequence[tuple[int, float]]
"""Tokens with their log-probabilities."""
TokenLimit = Callable[[Generation], int]
"""The maximum number of tokens, given what is generated so far. It is never below the initial budget."""


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Sequence[int]]
    budgets: Sequence[int]
    """The most new tokens for each prompt."""
    stops: set[int]
    sampling: Sampling | None = None
    """None is greedy."""
    seeds: Sequence[int] = ()
    """With `sampling`, one for each prompt."""
    until: Callable[[list[int]], bool] | None = None
    """Finishes a generation by its tokens."""
    limits: Sequence[TokenLimit] = ()
    """A generation that uses up its budget goes on as far as its limit allows, as reasoning must."""
    keeps_rows: bool = False
    """Whether the rows must keep their places in a batch, for hooks that tell them apart by position."""
    known: Sequence[Continuation] = ()
    """For each prompt, the tokens that greedy decoding is known to begin with. Those are not generated again."""
    keeps_hidden: bool = False
    """Asks for `Generation.hidden`, which a backend need not give."""


@dataclass(frozen=True)
class TokenScores:
    """For each scored token of one sequence."""

    log_probs: Sequence[float] = ()
    is_first: Sequence[bool] = ()
    """Whether it is the model's top-1 token."""
    standardised: Sequence[float] = ()
    """Its log-probability, in standard deviations from the mean under the model's own distribution."""


class Engine(ABC):
    """An opened model. Opening is cheap: the weights come with `load`, and go with `release`."""

    name: str
    revision = 1
    """As a component's. A run that was measured under another is measured anew."""
    ref: ModelRef
    is_loaded = False
    capabilities: frozenset[Capability] = frozenset()
    """What it offers beyond generating and scoring."""
    unsupported_reason = ""
    """Why it offers no weights to change, and the fix."""

    @abstractmethod
    def load(self) -> None:
        """Loads the source's weights. Its caller applies the transforms."""

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Facts for the report, as JSON, with the number of `parameters`."""

    @abstractmethod
    def seconds(self, work: Work) -> float:
        """A rough time for `work` on this machine."""

    def fingerprint(self) -> str:
        """That of `ref`, with whatever else about this engine changes the results."""
        return self.ref.fingerprint()

    def running(self) -> AbstractContextManager[object]:
        """Entered around all inference."""
        return nullcontext()


class Generator(ABC):
    @abstractmethod
    def end_tokens(self) -> Sequence[int]:
        """The tokens that the loaded model declares to end a text."""

    @abstractmethod
    def generate(self, request: GenerationRequest) -> list[Generation]: ...


class Scorer(ABC):
    @abstractmethod
    def score(self, sequences: Sequence[Tokens], *, spread: bool = False) -> list[TokenScores]:
        """Only with `spread` are the standardised scores computed."""


class LanguageEngine(Engine, Generator, Scorer):
    """It works on token ids. Chat templates, reasoning and replies are the same for every backend, and lie above."""

    tokenizer: Any
    """With the interface of a transformers tokenizer."""
    context: int
    stops_at_end_of_turn = False
    """Whether `end_tokens` are all at which the shipped model stops. If not, the template's end of a turn is added."""

    @property
    @abstractmethod
    def vocabulary_size(self) -> int: ...


class WeightsEngine(Engine):
    """An engine whose weights are a torch module, which can be read, changed and saved."""

    network: Network
    """None until it is loaded."""
    is_offloaded = False

    @property
    @abstractmethod
    def skeleton(self) -> Network:
        """The network's structure, without loading weights."""

    @abstractmethod
    def open(self, ref: ModelRef, *, lossless: bool) -> Self:
        """An engine like this one for the same source under other transforms, with weights of its own."""

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Saves the loaded network in the precision that its source was stored in, to which it is cast."""
