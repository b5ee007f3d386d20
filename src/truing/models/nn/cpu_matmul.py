"""Faster linear layers on a CPU, where they take two thirds of an audit's time. The weights stay as they are."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from truing import compat

_MIN_WEIGHT_ENTRIES = 100_000  # Below it, the detour through Python costs more than it saves.
_MIN_ROWS_FOR_ONEDNN = 4
_MAX_ROWS_FOR_WEIGHTS_FIRST = 128


def fast_matmul(network: nn.Module) -> AbstractContextManager[None]:
    """For inference and for training."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and _gains(layer)]
    # torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it on any.
    onednn = compat.onednn_linear() if torch.backends.cpu.get_cpu_capability() == "AVX512" else None
    return compat.patched_forward({layer: partial(_forward, layer, onednn) for layer in layers})


def _gains(layer: nn.Linear) -> bool:
    # A subclass, or a layer with a forward of its own, does more than multiply.
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= _MIN_WEIGHT_ENTRIES


def _forward(layer: nn.Linear, onednn: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.numel() // layer.in_features if _fits(layer, inputs) else 0
    if rows and not torch.is_autocast_enabled("cpu"):
        if rows >= _MIN_ROWS_FOR_ONEDNN and onednn:
            if not torch.is_grad_enabled():
                return onednn(inputs, layer.weight, layer.bias)
            outputs = _Product.apply(inputs.reshape(rows, -1), layer.weight, onednn).view(*inputs.shape[:-1], -1)
            return outputs if layer.bias is None else outputs + layer.bias
        if rows <= _MAX_ROWS_FOR_WEIGHTS_FIRST and not torch.is_grad_enabled():
            return _weights_first(layer, inputs)
    return nn.Linear.forward(layer, inputs)


class _Product(torch.autograd.Function):
    """a bᵀ in oneDNN. Its gradients are such products too, so it has derivatives of any order."""

    @staticmethod
    def forward(context: Any, left: torch.Tensor, right: torch.Tensor, onednn: Any) -> torch.Tensor:
        needs_left, needs_right, _ = context.needs_input_grad
        context.save_for_backward(left if needs_right else None, right if needs_left else None)
        context.onednn = onednn
        # It takes a transposed matrix without a copy, and no other strides.
        return onednn(left.contiguous(), right if right.T.is_contiguous() else right.contiguous(), None)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (gradient,), (left, right) = gradients, context.saved_tensors
        of_left = None if right is None else _Product.apply(gradient, right.T, context.onednn)
        of_right = None if left is None else _Product.apply(gradient.T, left.T, context.onednn)
        return of_left, of_right, None


def _fits(layer: nn.Linear, inputs: torch.Tensor) -> bool:
    """Any other input is left to torch, which multiplies it or says what is wrong with it."""
    is_dense = inputs.layout == torch.strided and not inputs.is_nested
    return is_dense and inputs.dtype == layer.weight.dtype and inputs.shape[-1:] == (layer.in_features,)


def _weights_first(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """(W xᵀ)ᵀ in place of x Wᵀ. BLAS repacks its right operand, which is then the small one."""
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], -1)
