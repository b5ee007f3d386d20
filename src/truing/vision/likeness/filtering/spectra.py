"""A filter's frequency response, and the human contrast sensitivity function (CSF)."""

import numpy as np
import torch

from truing.vision.likeness.filtering.filters import QUADRANT, SIDE, Filter

DEGREES = 3
"""Of visual angle, across a stimulus."""
FREQUENCIES = np.arange(1, QUADRANT)
"""In cycles across the image."""
_GLANCE_HERTZ = 5  # People saw each image for 200 ms.
_IMPULSES = 7


def sensitivity(cycles: np.ndarray) -> np.ndarray:
    """Kelly's (1979) contrast sensitivity, scaled to a peak of 1, at positive frequencies in cycles an image."""

    def unscaled(per_degree: np.ndarray) -> np.ndarray:
        speed, angular = _GLANCE_HERTZ / per_degree, 2 * np.pi * per_degree
        scale = 6.1 + 7.3 * np.abs(np.log10(speed / 3)) ** 3
        return scale * speed * angular**2 * np.exp(-2 * angular * (speed + 2) / 45.9)

    return unscaled(cycles / DEGREES) / unscaled(np.linspace(1, QUADRANT, 5000) / DEGREES).max()


def sensitivity_filter() -> Filter:
    radii = np.hypot(*np.ogrid[:QUADRANT, :QUADRANT])
    return Filter("fourier", torch.tensor(np.where(radii > 0, sensitivity(np.maximum(radii, 1)), 1)).float())


def spectrum(low_pass: Filter) -> np.ndarray:
    """The gain at each of `FREQUENCIES`, over all orientations and, for the sake of resizing, several positions."""
    impulses = torch.zeros(_IMPULSES, SIDE, SIDE)
    for index in range(_IMPULSES):
        impulses[index, QUADRANT + index, QUADRANT + index] = 1
    gains = (torch.fft.fft2(low_pass(impulses)) / torch.fft.fft2(impulses)).real.mean(0).numpy()
    cycles = np.fft.fftfreq(SIDE, 1 / SIDE)
    rings = np.hypot(cycles[:, None], cycles).round().astype(int).ravel()
    return np.bincount(rings, gains.ravel())[FREQUENCIES] / np.bincount(rings)[FREQUENCIES]


def distance_from_people(gains: np.ndarray, cycles: np.ndarray = FREQUENCIES) -> float:
    """The root mean square of the gap to contrast sensitivity, weighted by natural images' power, 1 / f^2."""
    weights = cycles**-2.0
    return float(np.sqrt(np.trapezoid(weights * (sensitivity(cycles) - gains) ** 2) / np.trapezoid(weights)))


def nearest_sigma() -> float:
    """The sigma of the Gaussian blur that best fits the CSF."""
    cycles, sigmas = np.linspace(1, QUADRANT, 2000), np.arange(1, 5, 0.01)
    gaps = [distance_from_people(np.exp(-2 * (np.pi * sigma * cycles / SIDE) ** 2), cycles) for sigma in sigmas]
    return float(sigmas[np.argmin(gaps)])
