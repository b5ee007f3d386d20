"""Objectives that several methods share."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from truing.models.backends.transformers.inference.scoring import target_log_probs
from truing.models.nn.data_parallel import split_forward
from truing.models.text.tokenization import Tokens


def next_token_loss(network: nn.Module, batch: Sequence[Tokens]) -> torch.Tensor:
    """The mean cross-entropy of the scored tokens."""
    return -split_forward(partial(target_log_probs, network), batch).mean()  # Processes send each other no logits.
