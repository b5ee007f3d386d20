"""The ELBO on a text's log-likelihood, and the masked diffusion training loss. Both are LLaDA's."""

import random
from collections.abc import Sequence

import torch

from truing.core import progress
from truing.core.batches import in_batches
from truing.core.fingerprints import derive_seed
from truing.models.backends.protocols import Network
from truing.models.diffusion.forward import token_log_probs
from truing.models.text.tokenization import Tokens

_MIN_NOISE = 0.001
_BATCH_SIZE = 16


def masked(row: Tokens, positions: Sequence[int], mask: int) -> Tokens:
    hidden = set(positions)
    return Tokens(tuple(mask if at in hidden else token for at, token in enumerate(row.ids)), positions)


def masked_scores(
    network: Network, rows: Sequence[Tokens], maskings: Sequence[Sequence[int]], mask: int
) -> torch.Tensor:
    """For each row, the summed log-probability of the tokens that its masking hides, from one pass."""
    pairs = list(zip(rows, maskings, strict=True))
    states = [masked(row, positions, mask) for row, positions in pairs]
    targets = [[row.ids[at] for at in positions] for row, positions in pairs]
    return torch.stack([found.sum() for found in token_log_probs(network, states, targets, mask)])


def sample_maskings(positions: Sequence[int], draws: int, rng: random.Random) -> list[list[int]]:
    """Their sizes are spread evenly from one position to all, so that each size is as likely as any other."""
    offset, size = rng.random(), len(positions)
    return [sorted(rng.sample(positions, int((offset + draw) / draws * size) + 1)) for draw in range(draws)]


def estimates(network: Network, rows: Sequence[Tokens], maskings: Sequence[Sequence[int]], mask: int) -> torch.Tensor:
    """Each masking's estimate of the bound: its score, scaled up to all of its row's scored tokens."""
    scores = masked_scores(network, rows, maskings, mask)
    scales = [len(row.scored) / len(positions) for row, positions in zip(rows, maskings, strict=True)]
    return scores * torch.tensor(scales, device=scores.device)


def bounds(network: Network, rows: Sequence[Tokens], mask: int, draws: int) -> list[float]:
    """The maskings depend on a row's tokens alone, so two models are compared on the same ones."""
    wanted = list(dict.fromkeys((row.ids, tuple(row.scored)) for row in rows if row.scored))
    found: dict[tuple[tuple[int, ...], tuple[int, ...]], float] = {}
    with progress.task("scoring", len(wanted), logged=False) as advance:
        for batch in in_batches(wanted, _BATCH_SIZE):
            sampled = [sample_maskings(scored, draws, random.Random(derive_seed(0, ids))) for ids, scored in batch]
            repeated = [Tokens(*key) for key in batch for _ in range(draws)]
            values = estimates(network, repeated, [one for maskings in sampled for one in maskings], mask)
            found |= zip(batch, values.view(-1, draws).mean(1).tolist(), strict=True)
            advance(len(batch))
    return [found.get((row.ids, tuple(row.scored)), 0.0) for row in rows]


def unmasking_loss(network: Network, batch: Sequence[Tokens], *, mask: int) -> torch.Tensor:
    """Masks each scored token with a probability t sampled for its row, and weighs the row's cross-entropy by 1 / t."""
    noise = _MIN_NOISE + (1 - _MIN_NOISE) * torch.rand(len(batch))
    maskings = [
        [at for at, hidden in zip(row.scored, torch.rand(len(row.scored)) < chance, strict=True) if hidden]
        for row, chance in zip(batch, noise, strict=True)
    ]
    scores = masked_scores(network, batch, maskings, mask)
    return -(scores / (noise * torch.tensor([len(row.scored) for row in batch])).to(scores.device)).mean()
