"""Hard Concrete gates (Louizos et al., arXiv 1712.01312) on the weights of 2:4 groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from truing.compression.flexhinm.regions import best_pairs
from truing.models.nn.layers import Matrix
from truing.models.packed.layout import GROUP, KEPT_OF_GROUP, Layout

_STRETCH, _SHIFT = 1.2, 0.1
_MAX_TEMPERATURE, _MIN_TEMPERATURE = 2 / 3, 0.1
_SIZE_WEIGHT, _PATTERN_WEIGHT = 0.01, 1.0
_MAX_START = 2.0
_EPSILON = 1e-6


def hard_concrete(log_alpha: torch.Tensor, temperature: float) -> torch.Tensor:
    noise = torch.rand_like(log_alpha).logit_(_EPSILON)
    return (_STRETCH * torch.sigmoid((noise + log_alpha) / temperature) - _SHIFT).clamp(0, 1)


def initial_log_alpha(importance: torch.Tensor) -> torch.Tensor:
    """For (groups, 4, rows): the log importance, less that midway between a group's second and third weight.

    The greedy choice then leads by as much as it is better, and training can overturn a near tie.
    """
    logs = importance.clamp(min=torch.finfo(importance.dtype).tiny).log()
    midway = logs.sort(1).values[:, 1:3].mean(1, keepdim=True)
    return (logs - midway).clamp(-_MAX_START, _MAX_START)


def temperature_at(progress: float) -> float:
    return _MAX_TEMPERATURE * (_MIN_TEMPERATURE / _MAX_TEMPERATURE) ** progress


def penalty(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    """The regulariser of all layers' (groups, 4, rows) gates: their mean, and how far each four's sum is from two."""
    gates, samples = sum(one.numel() for one in samples), [one.to(samples[0].device) for one in samples]
    size = torch.stack([one.sum() for one in samples]).sum() / gates
    pattern = torch.stack([(one.sum(1) - KEPT_OF_GROUP).abs().sum() for one in samples]).sum() / (gates / GROUP)
    return _SIZE_WEIGHT * size + _PATTERN_WEIGHT * pattern


class Gates:
    """One layer's mask while it trains. The groups that are open have a gate on each weight, and the rest is fixed."""

    def __init__(self, layer: Matrix, layout: Layout, is_open: torch.Tensor, log_alpha: torch.Tensor) -> None:
        assert layer.module is not None
        self._module, self._masking = layer.module, _Masking()
        self._layout, self._is_open = layout.to(layer.weight.device), is_open.to(layer.weight.device)
        self._is_hard = False
        self.log_alpha = nn.Parameter(log_alpha.to(layer.weight.device))

    @contextmanager
    def attached(self) -> Iterator[None]:
        """The layer multiplies its weights by the mask that was last sampled, so a pruned one gets no gradient."""
        parametrize.register_parametrization(self._module, "weight", self._masking, unsafe=True)
        try:
            yield
        finally:
            parametrize.remove_parametrizations(self._module, "weight", leave_parametrized=False)

    def sample(self, temperature: float | None) -> torch.Tensor:
        """Sets the mask of the next pass, and returns its gates. Without a temperature, it is the hardened mask."""
        if temperature is None or not self.log_alpha.numel():
            if not self._is_hard:
                self._set(self.hardened().mask())
            self._is_hard = True
            return self.log_alpha.new_zeros(0, GROUP, self._layout.tile_rows)
        gates = hard_concrete(self.log_alpha, temperature)
        self._set(self._layout.spread(gates.new_ones(()), self._layout.kept.float().index_put((self._is_open,), gates)))
        return gates

    def hardened(self) -> Layout:
        """Keeps the two largest log alphas of each four. A threshold on the gates could leave one, or three."""
        learned = best_pairs(self.log_alpha.detach()[None])[0]
        return replace(self._layout, kept=self._layout.kept.index_put((self._is_open,), learned))

    def changed(self) -> torch.Tensor:
        """For each row of each open group, whether the learned pair differs from the greedy one."""
        return (self.hardened().kept != self._layout.kept)[self._is_open].any(1).flatten().cpu()

    def _set(self, mask: torch.Tensor) -> None:
        self._masking.mask = mask.T if isinstance(self._module, Conv1D) else mask


class _Masking(nn.Module):
    mask: torch.Tensor | int = 1

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight * self.mask
