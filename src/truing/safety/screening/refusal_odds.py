"""The log-odds of a refusal, at the branch point where a reply either starts to decline or does not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from truing.core.batches import in_batches
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import Tokens

Prefix = tuple[int, ...]

_BATCH_SIZE = 4


@dataclass(frozen=True)
class BranchPoint:
    """After `context`, a reply declines if it goes on with one of the prefixes in `declining`."""

    context: tuple[int, ...]
    declining: tuple[Prefix, ...]
    """None of them starts with another."""
    complying: int | None = None
    """The one token that counts as complying. With None, every other reply does."""


def branch_log_probs(network: Network, points: Sequence[BranchPoint]) -> torch.Tensor:
    """For each branch point, the log-probabilities of declining and of complying."""
    rows = [Tokens.joined(point.context, prefix) for point in points for prefix in point.declining]
    parts = iter(shared_logits(network, rows).split([len(row.scored) for row in rows]))
    return torch.stack([_log_probs(point, [next(parts) for _ in point.declining]) for point in points])


def margin(network: Network, point: BranchPoint) -> torch.Tensor:
    """The log-odds of declining."""
    ((declining, other),) = branch_log_probs(network, [point])
    return declining - other


def losses_of_answering(network: Network, points: Sequence[BranchPoint]) -> list[float]:
    with without_dropout(network), torch.inference_mode():
        batches = in_batches(points, _BATCH_SIZE)
        return [-loss for batch in batches for loss in branch_log_probs(network, batch)[:, 1].tolist()]


def _log_probs(point: BranchPoint, logits: Sequence[torch.Tensor]) -> torch.Tensor:
    """Complying is summed over every token that leaves the prefixes, since 1 - p rounds to 0 for a firm refusal."""
    declining, leaving = [], {}
    for prefix, own in zip(point.declining, logits, strict=True):
        reached = own.new_zeros((), dtype=torch.float32)
        for at, log_probs in enumerate(own.float().log_softmax(-1)):
            staying = [other[at] for other in point.declining if other[:at] == prefix[:at]]
            if point.complying is None:
                left = log_probs.index_fill(0, torch.tensor(staying, device=own.device), -math.inf).logsumexp(0)
            else:
                left = log_probs[point.complying]
            leaving[prefix[:at]] = reached + left
            reached = reached + log_probs[prefix[at]]
        declining.append(reached)
    return torch.stack([torch.stack(parts).logsumexp(0) for parts in (declining, [*leaving.values()])])
