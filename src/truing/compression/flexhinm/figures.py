"""The report's figures for FlexHiNM pruning."""

from dataclasses import dataclass

import torch

from truing.core.findings import Picture, Series, Table
from truing.core.wording import number
from truing.models.packed.layout import GROUP, Layout

_SHOWN_TILES, _SHOWN_ROWS, _SHOWN_COLUMNS = 3, 16, 80
_REGIONS = ("Dense", "2:4", "Pruned")
_KEY = "2 is a weight of a dense vector, 1 is kept by its 2:4 group, and 0 is pruned."


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    outputs: int
    regions: tuple[int, int, int]
    dense_bytes: int
    kept: float
    unpermuted: float
    unstructured: float

    @property
    def kinds(self) -> int:
        return sum(map(bool, self.regions))


def region_table(layers: list[PrunedLayer]) -> Table:
    def row(layer: PrunedLayer) -> list[str]:
        inputs = sum(layer.regions)
        shares = [*(size / inputs for size in layer.regions), layer.kept, layer.unpermuted, layer.unstructured]
        return [layer.name, f"{layer.outputs:,} \u00d7 {inputs:,}", *(number(share, "share") for share in shares)]

    return Table(
        title="Regions and kept importance",
        caption="The share of each layer's vectors in each region, and of its importance that the mask keeps. Beside "
        "it is what the same regions keep without permutation, and what the best weights of each row would keep.",
        headings=["Layer", "Shape", *_REGIONS, "Kept", "Not permuted", "Unstructured"],
        rows=[row(layer) for layer in layers],
    )


def importance_picture(layers: list[PrunedLayer]) -> Picture:
    positions = [float(at) for at in range(1, len(layers) + 1)]
    order = sorted(layers, key=lambda layer: layer.kept)
    curves = {
        "This mask": [layer.kept for layer in order],
        "Not permuted": [layer.unpermuted for layer in order],
        "Unstructured": [layer.unstructured for layer in order],
    }
    return Picture(
        title="Kept importance",
        caption="No mask with as many weights in each row keeps more than the unstructured one.",
        x_label="Layers, from the one that keeps least",
        y_label="Share of the layer's importance",
        series=[Series(label=label, x=positions, y=y, shape="line") for label, y in curves.items()],
    )


def mask_pictures(name: str, layout: Layout) -> list[Picture]:
    """A corner of one mask in the model's order, and a sample of it in the order in which it is stored."""
    shades = layout.spread(torch.tensor(2.0), layout.kept.float())
    share, stored = min(1.0, _SHOWN_COLUMNS / layout.inputs), []
    for tile, rows in enumerate(layout.rows.split(layout.tile_rows)[:_SHOWN_TILES]):
        dense = layout.dense[tile, : round(share * layout.dense.shape[1])]
        columns = torch.cat([dense, layout.groups[tile, : round(share * layout.groups.shape[1])].flatten()])
        pruned = [0.0] * round(share * layout.regions[2])
        stored += [row + pruned for row in shades[rows[:_SHOWN_ROWS]][:, columns].tolist()]
    corner = shades[: len(stored), :_SHOWN_COLUMNS].tolist()
    return [
        Picture(
            title="A mask before permutation", caption=f"A corner of {name}, as model/ holds it. {_KEY}", cells=corner
        ),
        Picture(
            title="The same mask after permutation",
            caption=f"The first rows of its first tiles, as packed/ holds them, with each region's columns sampled in "
            f"proportion. In the 2:4 region, every row keeps two of each {GROUP}.",
            cells=stored,
        ),
    ]
