"""Objectives that several methods share."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from truing.models.encoding import Tokens
from truing.models.scoring import shared_logits
from truing.models.splitting import by_rows


def next_token_loss(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    """The mean cross-entropy of the scored tokens."""
    tokens = sum(len(row.scored) for row in batch)

    def part_of_mean(rows: Sequence[Tokens]) -> torch.Tensor:
        logits = shared_logits(network, rows).float()
        targets = [row.ids[position] for row in rows for position in row.scored]
        loss = functional.cross_entropy(logits, torch.tensor(targets, device=logits.device))
        return (loss * (len(targets) / tokens))[None]

    return by_rows(part_of_mean, batch).sum()  # So processes send each other one number, and not their logits.
