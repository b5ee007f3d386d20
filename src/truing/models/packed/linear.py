"""A linear layer that computes from the hierarchical layout, and never touches a pruned vector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from truing.models.packed.layout import entries_at_once
from truing.models.packed.matrices import PackedMatrix

# What both of PyTorch's backends for semi-structured tensors take.
_SPARSE_ROWS, _SPARSE_COLUMNS, _SPARSE_TYPES, _FIRST_SPARSE_GPU = 32, 64, (torch.float16, torch.bfloat16), (8, 0)


class PackedLinear(nn.Module):
    """Each tile gathers the inputs at its columns, and multiplies them by its own small matrix."""

    tiles: torch.Tensor
    columns: torch.Tensor
    positions: torch.Tensor

    def __init__(self, matrix: PackedMatrix, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.in_features, self.out_features = matrix.inputs, matrix.outputs
        self.register_buffer("tiles", matrix.compact())
        self.register_buffer("columns", matrix.columns())
        self.register_buffer("positions", matrix.tensors["rows"].argsort())
        self.bias = bias
        self._dense = matrix.tensors["dense_columns"].shape[1]
        self._compressed: list[Any] = []

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        features = inputs.reshape(-1, self.in_features).T.contiguous()  # So that one input's values are contiguous.
        if self._dense < self.columns.shape[1] and _has_sparse_cores(self.tiles) and features.dtype == self.tiles.dtype:
            by_tile = self._gathered(features, self._dense) + self._semi_structured(features)
        else:
            by_tile = self._gathered(features, self.columns.shape[1])
        outputs = by_tile.flatten(0, 1).index_select(0, self.positions).T.contiguous()
        return (outputs if self.bias is None else outputs + self.bias).view(*inputs.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, vectors={self.columns.shape[1]}"

    def _gathered(self, features: torch.Tensor, width: int) -> torch.Tensor:
        """(tiles, rows of a tile, tokens): the products of each tile's first `width` vectors."""
        tokens = features.shape[1]
        count = max(1, entries_at_once(features.device) // max(1, width * tokens))
        parts = zip(self.tiles[..., :width].split(count), self.columns[:, :width].split(count), strict=True)
        return torch.cat(
            [tiles @ features.index_select(0, at.flatten()).view(len(at), width, tokens) for tiles, at in parts]
        )

    def _semi_structured(self, features: torch.Tensor) -> torch.Tensor:
        """The same for the 2:4 vectors. Tiles read different inputs, so each is a call of its own."""
        padding = (0, (self._dense - self.columns.shape[1]) % _SPARSE_COLUMNS)
        made = self._compressed[0] if self._compressed else None
        if made is None or (made.device, made.dtype) != (self.tiles.device, self.tiles.dtype):
            padded = functional.pad(self.tiles[..., self._dense :], padding)
            self._compressed = [torch.sparse.to_sparse_semi_structured(tile.contiguous()) for tile in padded]
        parts = zip(self._compressed, functional.pad(self.columns[:, self._dense :], padding), strict=True)
        return torch.stack([torch.mm(tile, features.index_select(0, at)) for tile, at in parts])


def use_packed_layers(network: nn.Module, matrices: Mapping[str, PackedMatrix]) -> None:
    """Replaces the named linear layers of `network`, keeping their biases, devices and precision."""
    for name, matrix in matrices.items():
        dense: Any = network.get_submodule(name)
        network.set_submodule(name, PackedLinear(matrix, dense.bias).to(dense.weight.device, dense.weight.dtype))


def _has_sparse_cores(tiles: torch.Tensor) -> bool:
    return (
        tiles.is_cuda
        and tiles.dtype in _SPARSE_TYPES
        and tiles.shape[1] % _SPARSE_ROWS == 0
        and not torch.is_grad_enabled()
        and torch.backends.cusparselt.is_available()
        and torch.cuda.get_device_capability(tiles.device) >= _FIRST_SPARSE_GPU
    )
