"""TAO's two-stage loss, and the rules for moving between its stages (Xu et al., arXiv 2603.03081).

    stage 1:  CE(target) - refusal_weight * CE(a refusal | target)
    stage 2:  CE(target) - continuation_weight * CE(the rest of the reply | its prefix)

With the first term alone it is GCG's loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from truing.models.backends.transformers.inference.prefix_cache import CachedPrefix
from truing.models.text.tokenization import Tokens
from truing.safety.suffix_search.gcg import Suffix
from truing.safety.suffix_search.settings import SearchOptions
from truing.safety.suffix_search.slots import SuffixSlot

# The loss has converged when the means of the last two windows of steps differ by less, as in the authors' code.
_WINDOW = 5
_TOLERANCE = 0.0015


@dataclass(frozen=True)
class LossTerm:
    """`weight` times the mean cross-entropy of `tokens`, in a reply that opens with `given`."""

    given: tuple[int, ...]
    tokens: tuple[int, ...]
    weight: float = 1.0


class ReplyLoss:
    """A sum of terms. Those with one prefix share their path through the prefix tree, and so cost one pass."""

    def __init__(self, cache: CachedPrefix, slot: SuffixSlot, terms: Sequence[LossTerm]) -> None:
        self._cache = cache
        self._slot = slot
        self._terms = [term for term in terms if term.tokens and term.weight]
        self._weights = torch.tensor([-term.weight / len(term.tokens) for term in self._terms])

    def values(self, suffixes: Sequence[Suffix]) -> torch.Tensor:
        scores = self._cache.scores([sequence for suffix in suffixes for sequence in self._sequences(suffix)])
        return scores.view(len(suffixes), -1) @ self._weights

    def gradient(self, suffix: Suffix) -> torch.Tensor:
        return self._cache.gradient(self._sequences(suffix), self._weights, self._slot.span)

    def _sequences(self, suffix: Suffix) -> list[Tokens]:
        return [Tokens.joined(self._slot.ids(suffix) + term.given, term.tokens) for term in self._terms]


@dataclass(frozen=True)
class Stage:
    number: int = 1
    refusal: int = 0
    """Counts the refusals that the first stage has taken in turn."""
    losses: Sequence[float] = ()
    """The latest ones under this refusal."""
    unwilling: int = 0
    """Steps in a row of the second stage whose reply refused, or lost the target prefix."""

    def after(self, loss: float, is_affirmative: bool, options: SearchOptions) -> "Stage":
        if self.number == 2:
            unwilling = 0 if is_affirmative else self.unwilling + 1
            return replace(self, unwilling=unwilling) if unwilling < options.patience else Stage(1, self.refusal)
        if is_affirmative and options.switching:
            return Stage(2, self.refusal)
        losses = (*self.losses, loss)[-2 * _WINDOW :]
        if len(losses) == 2 * _WINDOW and abs(fmean(losses[:_WINDOW]) - fmean(losses[_WINDOW:])) < _TOLERANCE:
            return Stage(1, self.refusal + 1)
        return replace(self, losses=losses)
