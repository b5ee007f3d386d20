"""What follows from an engine that gives its logits: token scores, and an output head that outlasts the weights."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from truing.core import progress
from truing.models.backends.protocols import LanguageEngine, TokenScores
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.text.tokenization import Tokens

OutputHead = Callable[[torch.Tensor], torch.Tensor]
"""From last hidden states to float32 logits."""
_LOGITS_AT_A_TIME = {"cpu": 2**18}  # So that each pass over them finds them in the processor's cache.
_LOGITS_ON_ACCELERATORS = 2**24
_MIN_LOG_PROB = -80.0
_MAX_HEAD_ERROR = 0.005  # As a KL divergence. llama.cpp quantizes the inputs of a quantized head, which gives less.


class LogitsPass(NamedTuple):
    """One forward pass. For each scored token that it predicts: its row of `logits`, its sequence, and its slot."""

    logits: torch.Tensor
    rows: Sequence[int]
    sequences: Sequence[int]
    slots: Sequence[int]
    """Which of the sequence's scored tokens it is."""
    hidden: torch.Tensor | None = None
    """The last hidden state behind each row of `logits`."""


class LogitsEngine(LanguageEngine):
    @abstractmethod
    def logits(self, sequences: Sequence[Tokens], *, hidden: bool = False) -> Iterator[LogitsPass]:
        """Each sequence must have a scored token."""

    @abstractmethod
    def output_layer(self) -> tuple[nn.Linear, float | None]:
        """The loaded model's last linear layer, which holds no other weights; and the soft cap on its logits.

        Raises `NotImplementedError` where it is no plain matrix.
        """

    def score(self, sequences: Sequence[Tokens], *, spread: bool = False) -> list[TokenScores]:
        return score_tokens(self.logits, sequences, spread=spread)

    def scored_logits(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        """Those that predict each scored token, in order. All are held at once, so give few sequences."""
        rows: dict[tuple[int, int], torch.Tensor] = {}
        for found in self.logits(sequences):
            rows.update(zip(zip(found.sequences, found.slots, strict=True), found.logits[[*found.rows]], strict=True))
        return torch.stack([rows[place] for place in sorted(rows)])

    def head_scale(self, sample: Tokens) -> float | None:
        """Some architectures scale their logits, each under a key of its own. So the scale is measured.

        None if hidden states do not give back this model's logits on the `sample`.
        """
        try:
            layer, cap = self.output_layer()
        except NotImplementedError:
            return None
        found, *_ = self.logits([sample], hidden=True)
        if found.hidden is None or (found.logits.shape[1], found.hidden.shape[1]) != layer.weight.shape:
            return None
        true, plain = found.logits.float(), _project(layer, None, 1.0, found.hidden).to(found.logits.device)
        fitted = 1.0 if cap else float((true * plain).nansum() / plain.square().nansum())
        scale = 1.0 if abs(fitted - 1) < 0.01 else fitted
        again = _project(layer, cap, scale, found.hidden).to(true.device)
        return scale if kl_divergence(true.log_softmax(-1), again.log_softmax(-1)).mean() < _MAX_HEAD_ERROR else None

    def output_head(self, scale: float) -> OutputHead:
        return partial(_project, *self.output_layer(), scale)


def _project(layer: nn.Linear, cap: float | None, scale: float, hidden: torch.Tensor) -> torch.Tensor:
    with fast_matmul(layer):
        logits = layer(hidden.to(layer.weight)).float()
    return cap * (logits / cap).tanh() if cap else logits.mul_(scale) if scale != 1 else logits


def rows_at_a_time(logits: torch.Tensor) -> int:
    """For work on whole rows of logits. It also bounds their float32 copies."""
    return max(1, _LOGITS_AT_A_TIME.get(logits.device.type, _LOGITS_ON_ACCELERATORS) // logits.shape[-1])


def kl_divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Of each row, in nats, from log-probabilities. It overwrites `other`."""
    reference = reference.clamp(min=_MIN_LOG_PROB)  # A masked logit has no weight, and infinity times zero is NaN.
    return other.clamp_(min=_MIN_LOG_PROB).sub_(reference).mul_(reference.exp_()).sum(-1).neg_().clamp_(min=0)


def score_tokens(
    forward: Callable[[Sequence[Tokens]], Iterable[LogitsPass]], sequences: Sequence[Tokens], *, spread: bool = False
) -> list[TokenScores]:
    chosen = [sequence for sequence in sequences if sequence.scored]
    lengths = torch.tensor([len(sequence.scored) for sequence in chosen], dtype=torch.long)
    starts, columns = lengths.cumsum(0) - lengths, torch.empty(2 + spread, int(lengths.sum()))
    with progress.task("scoring", columns.shape[1], logged=False) as advance:
        for logits, rows, members, slots, _ in forward(chosen) if chosen else ():
            targets = [chosen[one].ids[chosen[one].scored[slot]] for one, slot in zip(members, slots, strict=True)]
            summaries = [_summary(part.float(), spread) for part in logits.split(rows_at_a_time(logits))]
            normalizer, first, *moments = torch.cat(summaries, 1)[:, [*rows]]
            found = logits[[*rows], targets].float()
            values = [found - normalizer, found >= first, *([(found - moments[0]) / moments[1]] if spread else [])]
            columns[:, starts[[*members]] + torch.tensor(slots)] = torch.stack(values).cpu()
            advance(len(rows))
            del logits
    scores = (
        TokenScores(part[0].tolist(), part[1].bool().tolist(), *part[2:].tolist())
        for part in columns.split(lengths.tolist(), 1)
    )
    return [next(scores) if sequence.scored else TokenScores() for sequence in sequences]


def _summary(logits: torch.Tensor, spread: bool) -> torch.Tensor:
    """For each row: the log of its normalizer, a first choice's logit and, with `spread`, their mean and deviation.

    In a tie no token is the first choice, or dead weights would seem to know every text by heart.
    """
    largest = logits.amax(-1, keepdim=True)
    shifted = logits - largest
    first = largest[:, 0].masked_fill(shifted.sign().sum(-1) > 1 - shifted.shape[-1], torch.inf)
    weights = shifted.exp() if spread else shifted.exp_()
    total, largest = weights.sum(-1), largest[:, 0]
    if not spread:
        return torch.stack([largest + total.log(), first])
    shifted.clamp_(min=-1e4)  # A masked logit has no weight, and infinity times zero is no number.
    mean = weights.mul_(shifted).sum(-1) / total
    variance = weights.mul_(shifted).sum(-1) / total - mean.square()
    return torch.stack([largest + total.log(), first, largest + mean, variance.clamp(min=1e-6).sqrt()])
