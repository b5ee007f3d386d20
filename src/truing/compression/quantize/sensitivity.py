"""How much KL divergence the rounding of each matrix costs, to second order.

An error Δ in a matrix costs ½ Σ F·Δ², where F is the diagonal of the Fisher information: for the weight from input j
to output i, the sum over tokens of (gradient at i)² · (input j)². It is kept as one factor for each row and one for
each column. The latter is llama.cpp's importance matrix, with each token weighted by its gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from truing.core import progress
from truing.core.errors import InputError
from truing.models.backends.llama_cpp.rounding import rounded
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.scoring import scored_logits
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import Matrix
from truing.models.text.tokenization import Tokens

# Coarse rounding also overturns tokens that the model is sure of, and at a temperature of 1 those have no gradient.
_TEMPERATURE = 1.5
_FLOOR = 0.05  # Of the median, for inputs that the calibration data leaves idle.
_SAMPLED_ROWS = 64


@dataclass
class Fisher:
    weight: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor

    @classmethod
    def empty(cls, weight: torch.Tensor) -> "Fisher":
        return cls(weight, *(torch.zeros(size, device=weight.device) for size in weight.shape))

    @property
    def importance(self) -> torch.Tensor:
        """With a mean of 1."""
        floored = self.columns + _FLOOR * self.columns.median() + torch.finfo(torch.float32).tiny
        return floored / floored.mean()


def measure_fisher(
    network: Network, layers: Mapping[str, Matrix], embeddings: str, sequences: Sequence[Tokens], seed: int
) -> dict[str, list[Fisher]]:
    """By tensor, with a part for each of its uses: tied embeddings are first the output head, and then a table."""
    table = network.get_input_embeddings()
    found = {name: [Fisher.empty(layer.weight)] for name, layer in layers.items()}
    found.setdefault(embeddings, []).append(lookups := Fisher.empty(table.weight.detach()))
    inputs: dict[Any, torch.Tensor] = {}
    tokens = sum(len(sequence.scored) for sequence in sequences)

    def keep(module: Any, arguments: tuple[Any, ...], _: dict[str, Any]) -> None:
        inputs[module] = arguments[0].detach()

    def add(fisher: Fisher, given: torch.Tensor, gradient: torch.Tensor) -> None:
        squares = gradient.flatten(0, -2).float().square() / tokens
        if fisher is lookups:
            fisher.rows.index_add_(0, given.flatten(), squares.sum(1))
            fisher.columns += squares.sum(0)
        else:
            fisher.rows += squares.sum(0)
            fisher.columns += squares.sum(1) @ given.flatten(0, -2).float().square()

    def watch(module: Any, fisher: Fisher, output: torch.Tensor) -> torch.Tensor:
        output.requires_grad_().register_hook(partial(add, fisher, inputs.pop(module)))
        return output.clone()  # A model may scale it in place.

    parts = {layer.module: found[name][0] for name, layer in layers.items() if layer.module} | {table: lookups}
    calls, outputs = (
        {module: partial(keep, module) for module in parts},
        {module: partial(watch, module, fisher) for module, fisher in parts.items()},
    )
    generator = torch.Generator().manual_seed(seed)
    with hooked(calls=calls, outputs=outputs), torch.enable_grad():
        for sequence in progress.track(sequences, "calibrating"):
            logits = scored_logits(network, [sequence])
            logits.backward(_fisher_probe(logits.detach(), generator).to(logits))
    return found


def _fisher_probe(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A random vector with the covariance diag(p) - ppᵀ. It has less variance than the gradient of a sampled token."""
    probabilities = (logits.float() / _TEMPERATURE).softmax(-1)
    signs = torch.randint(2, logits.shape, generator=generator).to(probabilities) * 2 - 1
    noise = probabilities.sqrt() * signs
    return noise - probabilities * noise.sum(-1, keepdim=True)


def rounding_costs(name: str, uses: Sequence[Fisher], types: Sequence[GGMLQuantizationType], seed: int) -> list[float]:
    """For each type, from rows that are sampled by their likely part in it. Infinite where the width does not fit."""
    if not all(part.isfinite().all() for use in uses for part in (use.weight, use.rows, use.columns)):
        raise InputError(f"{name} or its gradient is not finite. Check the weights, or give --dtype float32.")
    costs = np.array([0.0 if uses[0].weight.shape[1] % GGML_QUANT_SIZES[type][0] == 0 else np.inf for type in types])
    importance, generator = uses[0].importance.cpu().numpy(), torch.Generator().manual_seed(seed)
    for use in (use for use in uses if use.rows.any()):
        columns = use.importance / len(use.columns) * (use.columns.sum() / use.rows.sum())
        squares = torch.cat([part.float().square().mean(1) for part in use.weight.split(4096)])
        chances = (use.rows * squares).double().cpu() + torch.finfo(torch.float64).tiny
        chosen = torch.multinomial(chances, _SAMPLED_ROWS, replacement=True, generator=generator)
        weights = (use.rows.cpu()[chosen] * chances.sum() / chances[chosen]).numpy() / _SAMPLED_ROWS
        rows = use.weight[chosen].float().cpu().numpy()
        for at in np.flatnonzero(np.isfinite(costs)).tolist():
            costs[at] += weights @ np.square(rounded(rows, types[at], importance) - rows) @ columns.cpu().numpy() / 2
    return costs.tolist()
