"""Sampling a token from each row's distribution, under a temperature, top-k and top-p."""

import math
import random
from collections.abc import Sequence

import torch

from truing.models.text.replies import Sampling


def sample_tokens(scores: torch.Tensor, sampling: Sampling | None, rng: Sequence[random.Random]) -> torch.Tensor:
    """Greedy, or inverse-CDF sampling with each row's own generator, which gives the same numbers on any device."""
    if not (sampling and sampling.temperature):
        # NumPy's is five times as fast as torch's on a CPU.
        return torch.from_numpy(scores.detach().numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
    scores = scores / sampling.temperature
    if sampling.top_k and sampling.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    probabilities = scores.softmax(-1)
    if sampling.top_p < 1:
        ordered = probabilities.sort(descending=True).values
        last = (ordered.cumsum(-1) < sampling.top_p).sum(-1, keepdim=True).clamp(max=probabilities.shape[-1] - 1)
        probabilities = probabilities.masked_fill(probabilities < ordered.gather(-1, last), 0)
    totals = probabilities.cumsum(-1)
    uniforms = torch.tensor([[1 - own.random()] for own in rng], device=scores.device)
    return (totals < uniforms * totals[:, -1:]).sum(-1)
