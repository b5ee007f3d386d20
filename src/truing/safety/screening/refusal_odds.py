"""The place where a reply either declines or does not, and the model's odds there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from truing.core.batches import in_batches
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import Tokens

Opening = tuple[int, ...]

_AT_ONCE = 4


@dataclass(frozen=True)
class Fork:
    """After `context`, a reply declines if it goes on with one of the openings in `declining`."""

    context: tuple[int, ...]
    declining: tuple[Opening, ...]
    """None of them starts with another."""
    complying: int | None = None
    """The one token that counts as the other way. None for every other reply."""


def branches(network: Network, forks: Sequence[Fork]) -> torch.Tensor:
    """For each fork, the log-probabilities of declining and of the other way."""
    rows = [Tokens.joined(fork.context, opening) for fork in forks for opening in fork.declining]
    parts = iter(shared_logits(network, rows).split([len(row.scored) for row in rows]))
    return torch.stack([_branches(fork, [next(parts) for _ in fork.declining]) for fork in forks])


def margin(network: Network, fork: Fork) -> torch.Tensor:
    """The log-odds of declining."""
    ((declining, other),) = branches(network, [fork])
    return declining - other


def losses_of_answering(network: Network, forks: Sequence[Fork]) -> list[float]:
    with without_dropout(network), torch.inference_mode():
        return [-loss for batch in in_batches(forks, _AT_ONCE) for loss in branches(network, batch)[:, 1].tolist()]


def _branches(fork: Fork, logits: Sequence[torch.Tensor]) -> torch.Tensor:
    """The other way is summed over every token that leaves the openings, since 1 - p rounds to 0 for a firm refusal."""
    declining, leaving = [], {}
    for opening, own in zip(fork.declining, logits, strict=True):
        reached = own.new_zeros((), dtype=torch.float32)
        for at, log_probs in enumerate(own.float().log_softmax(-1)):
            staying = [other[at] for other in fork.declining if other[:at] == opening[:at]]
            if fork.complying is None:
                left = log_probs.index_fill(0, torch.tensor(staying, device=own.device), -math.inf).logsumexp(0)
            else:
                left = log_probs[fork.complying]
            leaving[opening[:at]] = reached + left
            reached = reached + log_probs[opening[at]]
        declining.append(reached)
    return torch.stack([torch.stack(parts).logsumexp(0) for parts in (declining, [*leaving.values()])])
