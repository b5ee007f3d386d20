"""Objectives that several methods share."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from truing.models.encoding import Tokens
from truing.models.scoring import shared_logits


def next_token_loss(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    """The mean cross-entropy of the scored tokens."""
    logits = shared_logits(network, batch).float()
    targets = [row.ids[position] for row in batch for position in row.scored]
    return functional.cross_entropy(logits, torch.tensor(targets, device=logits.device))
