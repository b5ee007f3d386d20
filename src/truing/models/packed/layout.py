"""The layout of hierarchical N:M sparsity (FlexHiNM): which weights of a matrix are kept.

The rows are reordered and cut into tiles. A vector is one column of a tile, and is dense, in a 2:4 group, or pruned.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

GROUP, KEPT_OF_GROUP = 4, 2
_MAX_SHORT_INDICES = 2**15


@dataclass(frozen=True)
class Layout:
    inputs: int
    rows: torch.Tensor
    """(outputs,): the matrix's row at each position."""
    dense: torch.Tensor
    """(tiles, dense vectors): their columns."""
    groups: torch.Tensor
    """(tiles, groups, 4): their columns."""
    kept: torch.Tensor
    """(tiles, groups, 4, rows of a tile): True for two of each four. Rows that pad a short last tile mean nothing."""

    @property
    def tile_rows(self) -> int:
        return self.kept.shape[-1]

    @property
    def kept_in_a_row(self) -> int:
        return self.dense.shape[1] + KEPT_OF_GROUP * self.groups.shape[1]

    @property
    def regions(self) -> tuple[int, int, int]:
        """How many vectors of each tile are dense, 2:4 and pruned."""
        dense, grouped = self.dense.shape[1], GROUP * self.groups.shape[1]
        return dense, grouped, self.inputs - dense - grouped

    def mask(self) -> torch.Tensor:
        """True for each weight that is kept, in the matrix's own order."""
        return self.spread(self.kept.new_ones(()), self.kept)

    def spread(self, dense: torch.Tensor, grouped: torch.Tensor) -> torch.Tensor:
        """The matrix that has these values in its dense vectors and its groups, and zero elsewhere."""
        tiles = grouped.new_zeros(len(self.dense), self.inputs, self.tile_rows)
        each = torch.arange(len(tiles), device=tiles.device)[:, None]
        tiles[each, self.dense] = dense
        tiles[each[..., None], self.groups] = grouped
        return tiles.mT.flatten(0, 1)[self.rows.argsort()]

    def as_tensors(self) -> dict[str, torch.Tensor]:
        """As the packed file holds it."""
        by_row = self.kept.permute(0, 3, 1, 2).flatten(0, 1)[: len(self.rows)].to(torch.uint8)
        first = (1 - by_row[..., 0]) * (2 - by_row[..., 1])
        second = 3 - (1 - by_row[..., 3]) * (2 - by_row[..., 2])
        halves = functional.pad(first | second << 2, (0, first.shape[1] % 2))
        index_type = torch.int16 if max(self.inputs, len(self.rows)) <= _MAX_SHORT_INDICES else torch.int32
        return {
            "rows": self.rows.to(index_type),
            "dense_columns": self.dense.to(index_type),
            "sparse_columns": self.groups.flatten(1).to(index_type),
            "sparse_indices": halves[:, ::2] | halves[:, 1::2] << 4,
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor], inputs: int, tile_rows: int) -> "Layout":
        rows, dense, columns = (tensors[name].long() for name in ("rows", "dense_columns", "sparse_columns"))
        groups, tile_rows = columns.view(len(columns), columns.shape[1] // GROUP, GROUP), min(tile_rows, len(rows))
        places = places_in_groups(tensors["sparse_indices"], groups.shape[1])
        places = functional.pad(places, (0, 0, 0, 0, 0, -len(rows) % tile_rows))
        places = places.view(len(groups), tile_rows, groups.shape[1], KEPT_OF_GROUP).permute(0, 2, 3, 1)
        each = torch.arange(GROUP, device=places.device, dtype=places.dtype)[:, None]
        return cls(inputs, rows, dense, groups, (places[:, :, :1] == each) | (places[:, :, 1:] == each))

    def to(self, device: torch.device | str) -> "Layout":
        return Layout(self.inputs, *(part.to(device) for part in (self.rows, self.dense, self.groups, self.kept)))


def places_in_groups(indices: torch.Tensor, groups: int) -> torch.Tensor:
    """(outputs, groups, 2): where in its group each kept weight lies. A byte holds four, from its lowest bits up."""
    places = torch.stack([indices >> shift & 3 for shift in (0, 2, 4, 6)], 2)
    return places.view(len(indices), 2 * indices.shape[1], KEPT_OF_GROUP)[:, :groups]


def tiled(matrix: torch.Tensor, rows: torch.Tensor, tile_rows: int) -> torch.Tensor:
    """(tiles, inputs, rows of a tile), so that a vector is contiguous. Zeros fill a short last tile."""
    ordered = functional.pad(matrix[rows], (0, 0, 0, -len(rows) % tile_rows))
    return ordered.unflatten(0, (-1, tile_rows)).mT.contiguous()


def vectors(tiles: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Each tile's vectors at its own `columns`, which may have any shape after the first axis."""
    count, inputs, tile_rows = tiles.shape
    starts = torch.arange(count, device=tiles.device)[:, None] * inputs
    return tiles.flatten(0, 1).index_select(0, (columns.flatten(1) + starts).flatten()).view(*columns.shape, tile_rows)


def entries_at_once(device: torch.device) -> int:
    """For work on many tiles: what fits a core's cache. An accelerator wants few, large calls."""
    return 2**18 if device.type == "cpu" else 2**26
