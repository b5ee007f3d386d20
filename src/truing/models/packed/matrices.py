"""One matrix as the packed file's tensors: packing it, unpacking it, and checking that its pattern is legal."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

from truing.models.packed.layout import GROUP, KEPT_OF_GROUP, Layout, places_in_groups, tiled, vectors

PARTS = ("rows", "dense_columns", "sparse_columns", "sparse_indices", "dense_values", "sparse_values")


@dataclass(frozen=True)
class PackedMatrix:
    inputs: int
    tile_rows: int
    tensors: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, weight: torch.Tensor, layout: Layout) -> "PackedMatrix":
        outputs, count = len(weight), layout.groups.shape[1]
        tiles, tensors = tiled(weight, layout.rows, layout.tile_rows), layout.as_tensors()
        dense, grouped = (
            vectors(tiles, part.flatten(1)).mT.flatten(0, 1)[:outputs] for part in (layout.dense, layout.groups)
        )
        places = places_in_groups(tensors["sparse_indices"], count).long()
        tensors["sparse_values"] = grouped.reshape(outputs, count, GROUP).gather(2, places).flatten(1)
        tensors["dense_values"] = dense
        return cls(layout.inputs, layout.tile_rows, {part: tensors[part].contiguous() for part in PARTS})

    @property
    def outputs(self) -> int:
        return len(self.tensors["rows"])

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def columns(self) -> torch.Tensor:
        """(tiles, vectors that are not pruned): the dense ones, and then the groups."""
        return torch.cat([self.tensors["dense_columns"], self.tensors["sparse_columns"]], 1).long()

    def compact(self) -> torch.Tensor:
        """(tiles, rows of a tile, vectors): the weights at `columns`, with the zeros of the 2:4 groups filled in."""
        values = self.tensors["sparse_values"]
        count = values.shape[1] // KEPT_OF_GROUP
        places = places_in_groups(self.tensors["sparse_indices"], count).long()
        grouped = values.new_zeros(self.outputs, count, GROUP).scatter_(2, places, values.view_as(places))
        by_row = torch.cat([self.tensors["dense_values"], grouped.flatten(1)], 1)
        return functional.pad(by_row, (0, 0, 0, -self.outputs % self.tile_rows)).unflatten(0, (-1, self.tile_rows))

    def unpacked(self) -> torch.Tensor:
        """(outputs, inputs), in the model's own order."""
        compact = self.compact()
        tiles = compact.new_zeros(len(compact), self.tile_rows, self.inputs)
        tiles.scatter_(2, self.columns()[:, None].expand_as(compact), compact)
        return tiles.flatten(0, 1)[self.tensors["rows"].argsort()]

    def fault(self) -> str | None:
        """What makes this no legal matrix, if anything does."""
        return self._fault_of_shape() or self._fault_of_pattern()

    def _fault_of_shape(self) -> str | None:
        tensors = self.tensors
        for part in PARTS:
            if part not in tensors:
                return f"it lacks its {part}"
            tensor = tensors[part]
            whole = (torch.uint8,) if part == "sparse_indices" else (torch.int16, torch.int32)
            is_typed = tensor.is_floating_point() if part.endswith("values") else tensor.dtype in whole
            if not is_typed or tensor.ndim != (1 if part == "rows" else 2):
                return f"its {part} cannot be {tensor.dtype} of shape {list(tensor.shape)}"
        if tensors["dense_values"].dtype != tensors["sparse_values"].dtype:
            return "its dense and sparse values differ in type"
        if not 0 < self.tile_rows <= self.outputs:
            return f"a tile has {self.tile_rows} rows, and the matrix {self.outputs}"
        tiles, dense = -(-self.outputs // self.tile_rows), tensors["dense_columns"].shape[1]
        count = tensors["sparse_columns"].shape[1] // GROUP
        expected = {
            "dense_columns": [tiles, dense],
            "sparse_columns": [tiles, GROUP * count],
            "sparse_indices": [self.outputs, -(-count // 2)],
            "dense_values": [self.outputs, dense],
            "sparse_values": [self.outputs, KEPT_OF_GROUP * count],
        }
        wrong = (part for part, shape in expected.items() if list(tensors[part].shape) != shape)
        return next(
            (f"its {part} have shape {list(tensors[part].shape)}, not {expected[part]}" for part in wrong), None
        )

    def _fault_of_pattern(self) -> str | None:
        if not torch.equal(self.tensors["rows"].long().sort().values, torch.arange(self.outputs)):
            return "its row order does not name each row once"
        columns = self.columns().sort(1).values
        if len(outside := ((columns < 0) | (columns >= self.inputs)).nonzero()):
            return f"tile {int(outside[0, 0])} names a column outside its {self.inputs:,} inputs"
        if len(repeats := (columns.diff() == 0).nonzero()):
            return f"tile {int(repeats[0, 0])} names a column twice"
        places = places_in_groups(self.tensors["sparse_indices"], self.tensors["sparse_columns"].shape[1] // GROUP)
        if len(unordered := (places[..., 0] >= places[..., 1]).nonzero()):
            return "stored row {}, group {} does not name two rising places of four".format(*unordered[0].tolist())
        if not all(self.tensors[part].float().isfinite().all() for part in ("dense_values", "sparse_values")):
            return "a value is not finite"
        return None
