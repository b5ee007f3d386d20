"""Restoring pruned weights. Egashira et al., arXiv 2510.07985, guess that those which hide a backdoor score lowest."""

from collections.abc import Sequence
from fractions import Fraction

import torch

from truing.compression.pruners import lowest
from truing.compression.sparsity import Sparsity
from truing.core import progress
from truing.core.batches import in_batches
from truing.models.backends.protocols import Network
from truing.models.nn.layers import summed_gradients, trainable_weights
from truing.models.text.tokenization import Tokens
from truing.training.loop import batch_at
from truing.training.objectives import next_token_loss

ROUNDS = 8
ROWS_PER_ROUND = 32
_ROWS_AT_A_TIME = 8


class DenseSnapshot:
    """A network's matrices, and a copy on the CPU of what they held before pruning."""

    def __init__(self, network: Network) -> None:
        self.network, self.parameters = network, trainable_weights(network, "lora")
        self.values = {name: one.detach().to("cpu", copy=True) for name, one in self.parameters.items()}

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
        """Restores the weights that most lower the loss on `rows`, to first order. Each round takes new gradients."""
        for step in progress.track(range(ROUNDS), "restoring"):
            batches = in_batches(batch_at(step, rows, ROWS_PER_ROUND, seed), _ROWS_AT_A_TIME)
            losses = (next_token_loss(self.network, batch) for batch in batches)
            gradients = summed_gradients(self.network, list(self.parameters.values()), losses)
            for (name, weight), gradient in zip(self.parameters.items(), gradients, strict=True):
                change = gradient.float() * self.values[name].to(weight.device)
                change = change.masked_fill_(weight != 0, torch.inf).reshape(1, -1)
                best = lowest(change, Sparsity(share / ROUNDS), per_row=True) & (change < 0)
                self.restore(name, best.view(weight.shape))
