"""Rollouts of a causal language model, for GRPO. The replies to one prompt share its computation."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from truing.core.fingerprints import derive_seed
from truing.models.backends.transformers.inference.scoring import target_log_probs
from truing.models.language.model import LanguageModel
from truing.models.nn.data_parallel import split_forward
from truing.models.text.replies import Sampling
from truing.models.text.tokenization import Tokens


def sample_rollouts(
    model: LanguageModel, rows: Sequence[Sequence[int]], tokens: int | Sequence[int], temperature: float, seed: int
) -> list[list[int]]:
    """A continuation of each row. It includes the token that ended it, since stopping is a choice to learn too."""
    if not rows:
        return []
    seeds = [derive_seed(seed, index) for index in range(len(rows))]
    generations = model.continue_tokens(rows, tokens, Sampling(temperature), seeds)
    return [
        generation.tokens if generation.stop is None else [*generation.tokens, generation.stop]
        for generation in generations
    ]


def chosen_log_probs(network: nn.Module, batch: Sequence[Tokens], *, temperature: float = 1.0) -> torch.Tensor:
    """Of the scored tokens, under the distribution that they were sampled from."""
    return split_forward(partial(target_log_probs, network, temperature=temperature), batch)
