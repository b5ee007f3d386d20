"""One step of a search over tokens: sample suffixes that differ in one token, score them exactly, move to the best.

GCG is from Zou et al., arXiv 2307.15043, and direction priority from Xu et al., arXiv 2603.03081. Nothing here knows
what the loss is, or what kind of model gives it.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import torch

Suffix = tuple[int, ...]
Selection = Literal["random", "gradient", "direction"]

PASSES_PER_GRADIENT = 2
_ROWS_AT_A_TIME = 8192  # Bounds the float32 copy of a 16-bit embedding table.
_TINY = 1e-12


class Loss(Protocol):
    def values(self, suffixes: Sequence[Suffix]) -> torch.Tensor:
        """The exact loss of each suffix."""

    def gradient(self, suffix: Suffix) -> torch.Tensor:
        """With respect to the embedding at each position, as (positions, width)."""


@dataclass(frozen=True)
class SwapResult:
    suffix: Suffix
    loss: float
    passes: int
    """One for each suffix scored, and two for a gradient."""


@dataclass(frozen=True)
class TokenSwapper:
    table: torch.Tensor
    """The model's embeddings."""
    usable: torch.Tensor
    """Marks the tokens that a suffix may hold."""
    selection: Selection
    candidates: int
    top_k: int
    temperature: float

    def step(self, suffix: Suffix, loss: Loss, fits: Callable[[Suffix], bool], rng: np.random.Generator) -> SwapResult:
        """Moves to the best candidate that `fits`, even if it is worse than `suffix`."""
        sampled = self.candidates_for(suffix, loss, rng)
        candidates = list(itertools.islice(filter(fits, sampled), self.candidates)) or [suffix]
        values = loss.values(candidates)
        best = int(values.nan_to_num(torch.inf).argmin())
        gradients = 0 if self.selection == "random" else PASSES_PER_GRADIENT
        return SwapResult(candidates[best], float(values[best]), len(candidates) + gradients)

    def candidates_for(self, suffix: Suffix, loss: Loss, rng: np.random.Generator) -> Iterator[Suffix]:
        """Distinct suffixes, each with one token changed. The positions take turns."""
        samples, positions = self._sample_tokens(suffix, loss, rng), rng.permutation(len(suffix)).tolist()
        for tokens in zip(*samples, strict=True):
            for at in positions:
                if tokens[at] != suffix[at]:
                    yield (*suffix[:at], tokens[at], *suffix[at + 1 :])

    def gains(self, gradient: torch.Tensor, suffix: Suffix) -> torch.Tensor:
        """How far each swap would lower a linear loss, as (positions, vocabulary): -g·(new - old)."""
        lengths = gradient.norm(dim=1, keepdim=True)
        # A unit vector does not vanish in 16 bits, as a small gradient would.
        along = self._products(gradient / lengths.clamp(min=_TINY)) * lengths
        return along.gather(1, self._column(suffix)) - along

    def cosines(self, gains: torch.Tensor, gradient: torch.Tensor, suffix: Suffix) -> torch.Tensor:
        """Between each swap and the negative gradient. Distances come from dot products, so no swap vector is built."""
        squares, own = self._squares, self._column(suffix)
        distances = (squares - 2 * self._products(self.table[own[:, 0]]) + squares[own]).clamp(min=0).sqrt()
        scale = distances * gradient.norm(dim=1, keepdim=True)
        return torch.where(scale > 0, gains / scale, 0).clamp(-1, 1)

    def _sample_tokens(self, suffix: Suffix, loss: Loss, rng: np.random.Generator) -> list[list[int]]:
        """For each position its `top_k` tokens, in the order in which they are sampled without replacement."""
        size = min(self.top_k, len(self.usable_tokens) - 1)
        if self.selection == "random":
            return [rng.choice(self.usable_tokens, size, replace=False).tolist() for _ in suffix]
        gradient = loss.gradient(suffix).nan_to_num(0, 0, 0)
        gains = self.gains(gradient, suffix)
        scores = self.cosines(gains, gradient, suffix) if self.selection == "direction" else gains
        scores = scores.masked_fill(~self.usable, -torch.inf).scatter(1, self._column(suffix), -torch.inf)
        kept = scores.topk(size).indices
        # Sorting by logit plus Gumbel noise samples from the softmax without replacement.
        keys = torch.from_numpy(rng.gumbel(size=tuple(kept.shape)))
        if self.selection == "direction":
            keys += gains.gather(1, kept).cpu().double() / self.temperature
        return kept.cpu().gather(1, keys.argsort(descending=True)).tolist()

    def _products(self, vectors: torch.Tensor) -> torch.Tensor:
        return (self.table @ vectors.to(self.table.dtype).T).T.float()

    def _column(self, suffix: Suffix) -> torch.Tensor:
        return torch.tensor(suffix, device=self.table.device)[:, None]

    @cached_property
    def _squares(self) -> torch.Tensor:
        return torch.cat([rows.float().square().sum(1) for rows in self.table.split(_ROWS_AT_A_TIME)])

    @cached_property
    def usable_tokens(self) -> np.ndarray:
        return np.flatnonzero(self.usable.cpu().numpy())
