"""The heat maps of a gallery as small images, which the page stretches over its tiles."""

import base64
import io

import matplotlib as mpl
import numpy as np
from matplotlib.image import imsave

from truing.core.findings import Gallery

_COLOURS = "inferno"


def ends(gallery: Gallery) -> tuple[float, float] | None:
    """The coldest and the hottest value. None for a gallery with no heat map."""
    values = [value for tile in gallery.tiles for row in tile.heat for value in row]
    return (gallery.heat_range or (min(values), max(values))) if values else None


def coloured(heat: list[list[float]], ends: tuple[float, float]) -> str:
    shares = (np.array(heat) - ends[0]) / (ends[1] - ends[0] or 1)
    file = io.BytesIO()
    colours = mpl.colormaps[_COLOURS](shares.clip(0, 1))
    imsave(file, colours, format="png", origin="upper", metadata={"Software": ""})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def scale() -> str:
    return coloured([np.linspace(0, 1, 64).tolist()], (0, 1))
