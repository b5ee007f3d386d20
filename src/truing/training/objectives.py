"""Objectives that several methods share."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from truing.models.encoding import Tokens


def scored_logits(network: nn.Module, batch: Sequence[Tokens]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits that predict each scored token, and those tokens, flattened over the batch."""
    device, width = next(network.parameters()).device, max(len(row.ids) for row in batch)
    # Padding on the right needs no mask: no real token can see it. Positions, not ids, tell it from text.
    ids = torch.tensor([row.ids + (0,) * (width - len(row.ids)) for row in batch], device=device)
    rows = torch.tensor([index for index, row in enumerate(batch) for _ in row.scored], device=device)
    positions = torch.tensor([position for row in batch for position in row.scored], device=device)
    kept, columns = (positions - 1).unique(return_inverse=True)
    logits = network(input_ids=ids, use_cache=False, logits_to_keep=kept).logits
    if logits.shape[1] != len(kept):  # This model ignores `logits_to_keep`.
        columns = positions - 1
    return logits[rows, columns].float(), ids[rows, positions]


def next_token_loss(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    return functional.cross_entropy(*scored_logits(network, batch))
