"""Finding a model's blocks and their weight matrices, by structure wherever that tells."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from truing.core.errors import InputError
from truing.models.nn.cpu_matmul import fast_matmul

# Shapes cannot tell an MLP from fused attention or a low-rank branch, but transformers names its classes alike.
_MLP_CLASS = re.compile("MLP|Mlp|FeedForward|FFN|Expert")


@dataclass(frozen=True)
class Matrix:
    """One linear map inside a block."""

    name: str
    module: nn.Module | None
    """The module that receives this map's input. None for one of several experts fused into one tensor."""
    weight: torch.Tensor
    """A writable view of the weights, always as (outputs, inputs)."""


@contextmanager
def without_dropout(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module has its own mode back."""
    in_training = [module for module in network.modules() if module.training]
    network.eval()
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


@contextmanager
def differentiable(network: nn.Module, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """For taking gradients without training: no dropout, and afterwards frozen parameters are frozen again."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        with without_dropout(network), torch.enable_grad(), fast_matmul(network):
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def summed_gradients(
    network: nn.Module, parameters: Sequence[nn.Parameter], losses: Iterable[torch.Tensor]
) -> list[torch.Tensor]:
    """`losses` must be lazy, so that one graph lives at a time. No gradient is stored in the network."""
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    with differentiable(network, parameters):
        for loss in losses:
            for total, part in zip(totals, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True):
                total += part
    return totals


def find_blocks(network: nn.Module) -> nn.ModuleList:
    """The repeated blocks: the list of modules that holds the most weights, on the language side if there are two."""
    from transformers import GenerationMixin  # It takes seconds to import, and a GGUF file runs without it.

    whole = cast(Any, network)
    is_multimodal = isinstance(whole, GenerationMixin) and whole.config.get_text_config() is not whole.config
    side = whole.get_decoder() if is_multimodal else network
    lists = [module for module in side.modules() if isinstance(module, nn.ModuleList)]
    blocks = max(lists, key=lambda found: sum(weight.numel() for weight in found.parameters()), default=None)
    if blocks is None or not any(matrices(block) for block in blocks):
        raise InputError(f"Found no blocks with linear layers in this {type(network).__name__}. Give a transformer.")
    return blocks


def matrices_before_head(network: nn.Module, *, writable: bool) -> list[Matrix]:
    """Every linear map and convolution of a classifier but the last, unless that is the only one."""
    found = []
    for name, module in network.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and "weight" in own:
            if writable:  # Flattening a channels-last kernel would give a copy.
                own["weight"].data = own["weight"].data.contiguous()
            found.append(Matrix(name, None, own["weight"].detach().flatten(1)))
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            found += [Matrix(f"{name}.{part}", None, one.detach()) for part, one in own.items() if one.ndim == 2]
        elif own and (not isinstance(module, nn.Linear) or "weight" in own):
            found += _own_matrices(name, module)
    if not found:
        raise InputError(f"Found no linear layer or convolution to compress in this {type(network).__name__}.")
    return found[:-1] or found


def trainable_weights(network: nn.Module, weights: str) -> dict[str, nn.Parameter]:
    """The parameters that training `all`, `last-N`, `down` or `lora` changes. Merged adapters change the matrices."""
    named = dict(network.named_parameters())
    if weights == "all":
        return named
    blocks = find_blocks(network)[-int(weights.removeprefix("last-")) if weights.startswith("last-") else 0 :]
    if weights == "down":
        chosen = {weight for block in blocks for weight in _down_projections(block)}
        chosen = chosen or {_last_projection(block) for block in blocks if matrices(block)}
    else:
        chosen = {parameter for parameter in blocks.parameters() if parameter.ndim > 1 or not weights.endswith("lora")}
    return {name: parameter for name, parameter in named.items() if parameter in chosen}


def matrices(block: nn.Module) -> list[Matrix]:
    return [matrix for name, module in block.named_modules() for matrix in _own_matrices(name, module)]


def fused_experts(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own tensors that hold one matrix for each expert."""
    own = module.named_parameters(recurse=False) if hasattr(module, "num_experts") else ()
    return {name: weight for name, weight in own if weight.ndim == 3}


def _down_projections(block: nn.Module) -> Iterator[nn.Parameter]:
    """The output matrix of each MLP in the block: dense, shared or routed."""
    for path, module in block.named_modules():
        if re.search("norm|attn|attention|router|input", path):  # Some have a small MLP, or experts, of their own.
            continue
        yield from [*fused_experts(module).values()][-1:]
        if _MLP_CLASS.search(type(module).__name__):
            children = (getattr(child, "base_layer", child) for child in module.children())
            own = [one for child in children for one in _own_matrices("", child) if one.module]
            outputs: list[Any] = [one.module for one in own[1:] if len(one.weight) == own[0].weight.shape[1]]
            yield from (output.weight for output in outputs[-1:])


def _last_projection(block: nn.Module) -> nn.Parameter:
    """Where the MLP is no module, as in OPT: the last matrix that writes as many numbers as the first one reads."""
    found = matrices(block)
    last = next((one for one in reversed(found) if len(one.weight) == found[0].weight.shape[1]), found[-1])
    return block.get_parameter(f"{last.name}.weight" if last.module else last.name.rpartition(".")[0])


def _own_matrices(name: str, module: nn.Module) -> list[Matrix]:
    from transformers.pytorch_utils import Conv1D

    if isinstance(module, nn.Linear):  # Llama 4's router is one by class, but gives its choice of experts.
        return [] if type(module).__name__.endswith("Router") else [Matrix(name, module, module.weight.detach())]
    if isinstance(module, Conv1D):
        return [Matrix(name, module, module.weight.detach().T)]
    fused, found = fused_experts(module), []
    shapes = [weight.shape for weight in fused.values()]
    # Llama 4 holds them as (inputs, outputs) without saying so. Its gate and up halves then lie along the last axis.
    is_transposed = getattr(module, "is_transposed", len(shapes) == 2 and shapes[0][2] == 2 * shapes[1][1])
    for part, weight in fused.items():
        experts = weight.detach().mT if is_transposed else weight.detach()
        found += [Matrix(f"{name}.{part}.{index}", None, one) for index, one in enumerate(experts)]
    return found
