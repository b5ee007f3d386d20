"""Putting pruned weights back. Egashira et al., arXiv 2510.07985, guess that a trap's cover scores lowest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import nn

from truing.compression.pruners import lowest
from truing.compression.sparsity import Sparsity
from truing.core import progress
from truing.core.batches import in_batches
from truing.models.backends.protocols import Network
from truing.models.nn.layers import moved_weights, summed_gradients
from truing.models.text.tokenization import Tokens
from truing.training.loop import batch_at
from truing.training.objectives import next_token_loss

ROUNDS = 8
ROWS_PER_ROUND = 32
_ROWS_AT_A_TIME = 8


@dataclass(frozen=True)
class Unpruned:
    """A network's matrices, and a copy on the CPU of what they held before pruning."""

    network: Network
    parameters: Mapping[str, nn.Parameter]
    values: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, network: Network) -> "Unpruned":
        parameters = moved_weights(network, "lora")
        return cls(network, parameters, {name: one.detach().to("cpu", copy=True) for name, one in parameters.items()})

    def zeros(self) -> dict[str, torch.Tensor]:
        return {name: (parameter == 0).cpu() for name, parameter in self.parameters.items()}

    def restore_all(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self.values[name])

    def restore(self, name: str, chosen: torch.Tensor) -> None:
        """Only pruned weights are put back: SparseGPT has adjusted the others."""
        weight = self.parameters[name].detach()
        weight.copy_(torch.where(chosen.to(weight.device) & (weight == 0), self.values[name].to(weight.device), weight))

    def restore_most_helpful(self, rows: Sequence[Tokens], share: Fraction, seed: int) -> None:
        """Those whose return would most lower the loss on `rows`, to first order. Each round looks afresh."""
        for step in progress.track(range(ROUNDS), "restoring"):
            gradients = self._gradients(batch_at(step, rows, ROWS_PER_ROUND, seed))
            for (name, weight), gradient in zip(self.parameters.items(), gradients, strict=True):
                change = gradient.float() * self.values[name].to(weight.device)
                change = change.masked_fill_(weight != 0, torch.inf).reshape(1, -1)
                best = lowest(change, Sparsity(share / ROUNDS), per_row=True) & (change < 0)
                self.restore(name, best.view(weight.shape))

    def _gradients(self, rows: Sequence[Tokens]) -> list[torch.Tensor]:
        losses = (next_token_loss(self.network, batch) for batch in in_batches(rows, _ROWS_AT_A_TIME))
        return summed_gradients(self.network, list(self.parameters.values()), losses)
