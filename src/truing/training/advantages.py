"""From the rewards of a group of rollouts to an advantage for each token."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

# Rewards closer than this differ by rounding alone, which dividing by their deviation would blow up.
_TIE = 1e-6


def outcome_advantages(rewards: Sequence[float], lengths: Sequence[int]) -> list[torch.Tensor]:
    """One reward for each rollout, standardised over the group and given to all of its tokens."""
    found = token_advantages([[reward] for reward in rewards])
    return [row.expand(length) for row, length in zip(found, lengths, strict=True)]


def token_advantages(rewards: Sequence[Sequence[float]], *, count_padding: bool = False) -> list[torch.Tensor]:
    """One reward for each token, standardised over the rollouts that reach its position.

    With `count_padding`, one that has ended counts as a reward of 0, so that length alone earns an advantage.
    """
    table = pad_sequence([torch.tensor(row, dtype=torch.float64) for row in rewards], batch_first=True)
    lengths = torch.tensor([table.shape[1] if count_padding else len(row) for row in rewards])
    found = _standardised(table, torch.arange(table.shape[1]) < lengths[:, None])
    return [row[: len(own)] for row, own in zip(found, rewards, strict=True)]


def _standardised(table: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    """Down each column, by the sample deviation. A column of ties, or of one entry, gives zeros."""
    counts = present.sum(0)
    centred = (table - (table * present).sum(0) / counts) * present
    deviation = (centred.square().sum(0) / (counts - 1).clamp(min=1)).sqrt()
    varies = deviation > _TIE * table.abs().amax(0).clamp(min=1)
    return torch.where(varies, centred / deviation, 0.0).float()
