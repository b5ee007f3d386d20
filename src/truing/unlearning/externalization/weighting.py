"""Soft Orthogonal Weighting: scales a concept's step down, the more its gradient overlaps the others'."""

import math
from collections.abc import Mapping, Sequence

import torch

Gradient = Mapping[str, torch.Tensor]


def paper_weight(own: Gradient, others: Sequence[Gradient], strength: float) -> float:
    """exp(-strength (s + 1)), where s is the absolute cosine with the others' sum, each weighted by its norm."""
    norms = [math.sqrt(_dot(other, other)) for other in others]
    if not sum(norms):
        return 1.0
    shares = [norm / sum(norms) for norm in norms]
    history = {name: sum(share * other[name] for share, other in zip(shares, others, strict=True)) for name in own}
    return math.exp(-strength * (abs(_cosine(own, history)) + 1))


def code_weights(own: Gradient, others: Sequence[Gradient], strength: float) -> dict[str, float]:
    """One weight for each matrix, from the signed cosine with the others' plain sum."""
    if not others:
        return dict.fromkeys(own, 1.0)
    cosines = {name: _cosine({name: own[name]}, {name: sum(other[name] for other in others)}) for name in own}
    return {name: math.exp(-strength * (cosine + 1)) for name, cosine in cosines.items()}


def swap_gradient(state: dict[str, torch.Tensor], concepts: int, concept: int, own: Gradient) -> list[Gradient]:
    """Stores this concept's gradient in the checkpointed `state`, and returns the latest of each other concept."""
    state.update({f"gradient {concept} {name}": part.clone() for name, part in own.items()})
    others = ({name: f"gradient {other} {name}" for name in own} for other in range(concepts) if other != concept)
    return [
        # An expert that a batch did not reach has no gradient.
        {name: state[key].to(own[name]) if key in state else torch.zeros_like(own[name]) for name, key in keys.items()}
        for keys in others
        if any(key in state for key in keys.values())
    ]


def _dot(first: Mapping[str, torch.Tensor | int], second: Mapping[str, torch.Tensor | int]) -> float:
    return float(sum(torch.as_tensor(first[name] * second[name]).sum().cpu() for name in first))


def _cosine(first: Gradient, second: Mapping[str, torch.Tensor | int]) -> float:
    scale = math.sqrt(_dot(first, first) * _dot(second, second))
    return _dot(first, second) / scale if scale else 0.0
