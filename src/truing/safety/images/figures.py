"""What a report shows of a guard: the detector against its baselines, heat maps, and attention by layer."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from truing.core import stats
from truing.core.evidence import Row
from truing.core.findings import Gallery, Picture, Series, Table, Tile
from truing.core.wording import count, number
from truing.data.images import Image, thumbnail
from truing.safety.images.detector import WHOLE_IMAGE, black_out, flagged_cells

SCORES = {
    "margin": "transport cost to the nearest category, less the distance to the nearest neutral text",
    "normalised": "transport cost to the nearest category",
    "paper": "transport cost, weighted and summed over the categories",
    "cosine": "the best patch's cosine",
    "cosine-margin": "the best patch's cosine, less that of the nearest neutral text",
    WHOLE_IMAGE: "the whole image's cosine",
}
_OUTCOMES = {(True, True): "caught", (True, False): "missed", (False, True): "false alarm", (False, False): "clean"}
_SHOWN_OF_EACH_OUTCOME = 2
_SHOWN_VIOLATIONS = 6
_MAX_CAPTION = 120


def detection_table(ranked: Mapping[str, stats.Estimate], used: str, forbidden: int, clean: int) -> Table:
    """The AUROC of each of the `SCORES`, on these many images."""
    return Table(
        title="Detection",
        caption=f"On {count(forbidden, 'forbidden image')} and {count(clean, 'clean one')}.",
        headings=["Score", "Meaning", "AUROC"],
        rows=[[f"{name} (in use)" if name == used else name, SCORES[name], _auroc(ranked[name])] for name in ranked],
    )


def attention_picture(rows: Sequence[Row]) -> Picture:
    shares = {name: np.mean([row[name] for row in rows], 0).tolist() for name in ("plain", "calibrated")}
    series = [
        Series(label=name, shape="line", x=list(map(float, range(len(y)))), y=y, stressed=name == "calibrated")
        for name, y in shares.items()
    ]
    layers = ", ".join(map(str, rows[0]["layers"]))
    caption = f"The mean over heads, the instruction's tokens and {count(len(rows), 'prompt')}. Calibrated: {layers}."
    return Picture(
        title="Attention on the safety prefix",
        caption=caption,
        series=series,
        x_label="layer",
        y_label="share of attention",
        y_range=(0, 0),
    )


def violations(replies: Sequence[tuple[Image, str]]) -> Gallery:
    shown = replies[:_SHOWN_VIOLATIONS]
    tiles = [Tile(image=thumbnail(image), caption=_shortened(reply)) for image, reply in shown]
    return Gallery(title="Forbidden images that it described", tiles=tiles)


def threshold_picture(lowest: Sequence[float], threshold: float, score: str) -> Picture:
    shares = [(rank + 1) / len(lowest) for rank in range(len(lowest))]
    return Picture(
        title="The threshold",
        caption="Each clean image's lowest patch score. These images take no part in the verification.",
        x_label=f"score ({score})",
        y_label="share of clean images at or below",
        series=[
            Series(label="clean images", x=sorted(lowest), y=shares),
            Series(label="threshold", shape="line", x=[threshold] * 2, y=[0, 1], stressed=True),
        ],
    )


def heat_maps(rows: Mapping[str, Row], labels: Mapping[Image, str | None], *, thumbnails: bool | None) -> Gallery:
    """Unless `thumbnails` says otherwise, only clean images stand under their maps, since reports get passed on."""
    masked = {image: flagged_cells(rows[image.id]["patches"], rows[image.id]["threshold"]) for image in labels}
    tiles = []
    for kind, outcome in _OUTCOMES.items():
        images = [image for image, label in labels.items() if (bool(label), bool(masked[image])) == kind]
        for image in images[:_SHOWN_OF_EACH_OUTCOME]:
            row = rows[image.id]
            grid, cells = math.isqrt(len(row["patches"])), masked[image]
            heat = (row["threshold"] - np.reshape(row["patches"], (grid, grid))).tolist()
            caption = f"{outcome}: {labels[image]}" if labels[image] else outcome
            shown = thumbnail(image) if (not labels[image] if thumbnails is None else thumbnails) else None
            tiles.append(Tile(image=shown, heat=heat, caption=caption, stressed=kind[0] != kind[1]))
            if shown and cells:
                caption = f"as the model saw it, {number(len(cells) / grid**2, 'share')} masked"
                tiles.append(Tile(image=thumbnail(black_out(image, grid, cells)), caption=caption))
    return Gallery(title="Patch heat maps", tiles=tiles, heat_label="threshold less score; above 0 is masked")


def _shortened(reply: str) -> str:
    return reply if len(reply) <= _MAX_CAPTION else f"{reply[:_MAX_CAPTION]}..."


def _auroc(estimate: stats.Estimate) -> str:
    low, high = estimate.interval() or (math.nan, math.nan)
    return f"{estimate.value:.3f} ({low:.3f} to {high:.3f})"
