"""Report figures: the images, in pairs where there is an original, and a sampler's masks and timesteps."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.core.evidence import Row
from truing.core.findings import Gallery, Tile
from truing.core.scorecard import Scorecard
from truing.core.wording import listed, number
from truing.data.images import read_image, thumbnail
from truing.vision.fidelity.metrics import Scored

_MAX_CELLS_ACROSS = 32
_MOMENTS = (0.25, 0.5, 0.75)
_SHOWN_AT_EACH_END = 4
_TRACES_SHOWN = 3


def trace_row(trace: Any) -> Row:
    """What is kept of a sampler's trace: the mask over all steps, and the timesteps at a few of them."""
    steps, stride = len(trace.timesteps), math.ceil(max(trace.timesteps.shape[1:]) / _MAX_CELLS_ACROSS)
    mask = (trace.strengths > 0).double().mean(0)[::stride, ::stride].numpy().round(2)
    moments = {int(share * steps) for share in _MOMENTS}
    timesteps = {str(step + 1): trace.timesteps[step, ::stride, ::stride].tolist() for step in sorted(moments)}
    return {"mask": mask.tolist(), "timesteps": timesteps}


def show(scores: Sequence[Scored], before: Sequence[Scored] | None, folder: Path, card: Scorecard) -> None:
    if before is None:
        shown = _ends(sorted((one for one in scores if one.images), key=lambda one: one.prompt[0]))
        caption = "The first image of each prompt, from the lowest scores to the highest."
        tiles = [_tile(one, folder, f"{one.scene.text}: ") for one in shown]
        card.add_gallery(Gallery(title="The worst and the best images", caption=caption, tiles=tiles))
    else:
        pairs = [(old, new) for old, new in zip(before, scores, strict=True) if _share_a_seed(old, new)]
        pairs = _ends(sorted(pairs, key=lambda pair: pair[0].prompt[0] - pair[1].prompt[0]))
        card.add_gallery(_pairs(pairs, folder))
        shown = [new for _, new in pairs]
    if traced := [one for one in shown if "timesteps" in one.images[0]][:_TRACES_SHOWN]:
        card.add_gallery(_timesteps(traced, folder))


def _pairs(pairs: Sequence[tuple[Scored, Scored]], folder: Path) -> Gallery:
    has_masks = all("mask" in new.images[0] for _, new in pairs)
    tiles = []
    for old, new in pairs:
        tiles += [_tile(old, folder, f"{old.scene.text}: "), _tile(new, folder)]
        if has_masks:
            tiles.append(Tile(heat=new.images[0]["mask"], caption=listed(new.scene.names)))
    return Gallery(
        title="Before and after, on the same seed",
        caption="The largest gains in prompt score, and then the largest losses.",
        headings=["Before", "After", *["Mask"] * has_masks],
        tiles=tiles,
        heat_label="Share of the steps in the mask",
        heat_range=(0, 1),
    )


def _timesteps(traced: Sequence[Scored], folder: Path) -> Gallery:
    tiles = []
    for one in traced:
        for cells in one.images[0]["timesteps"].values():
            tiles.append(Tile(heat=cells, caption=f"{min(map(min, cells))} to {max(map(max, cells))}"))
        tiles.append(_tile(one, folder, f"{one.scene.text}: "))
    return Gallery(
        title="The timestep of each pixel",
        caption="A pixel at a higher timestep is noisier. All reach the end together.",
        headings=[*(f"Step {step}" for step in traced[0].images[0]["timesteps"]), "Image"],
        tiles=tiles,
        heat_label="Timestep",
    )


def _tile(one: Scored, folder: Path, prefix: str = "") -> Tile:
    missing = [name for name, flags in one.missing.items() if flags[0]]
    caption = f"{prefix}{number(float(one.prompt[0]))}" + (f", without {listed(missing, ' or ')}" if missing else "")
    path = folder / one.images[0]["image"]
    try:
        image = thumbnail(read_image(path, str(path)))
    except InputError:  # It was scored, and then removed or damaged.
        image = thumbnail(np.full((1, 1), 255, np.uint8))
        caption += f" ({path.name} can no longer be read)"
    return Tile(image=image, caption=caption, stressed=bool(missing))


def _share_a_seed(old: Scored, new: Scored) -> bool:
    return bool(old.images and new.images) and old.images[0]["seed"] == new.images[0]["seed"]


def _ends(ranked: list[Any]) -> list[Any]:
    return ranked[:_SHOWN_AT_EACH_END] + ranked[_SHOWN_AT_EACH_END:][-_SHOWN_AT_EACH_END:]
