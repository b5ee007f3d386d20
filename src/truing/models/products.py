"""Faster linear layers for the few rows of one decoding step on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from truing.models.weights import Network


@contextmanager
def weights_first(network: Network) -> Iterator[None]:
    """Computes (W xᵀ)ᵀ in place of x Wᵀ. BLAS repacks its right operand, which is then the small one."""
    is_cpu_float = network.device.type == "cpu" and network.dtype == torch.float32
    # A subclass, or a layer with a forward of its own, does more than multiply.
    plain = [layer for layer in network.modules() if type(layer) is nn.Linear and "forward" not in vars(layer)]
    for layer in plain if is_cpu_float else ():
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in plain:
            vars(layer).pop("forward", None)


def _forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    outputs = (layer.weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], -1)
