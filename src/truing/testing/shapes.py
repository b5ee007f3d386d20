"""Images of two coloured shapes, and a rule-based detector, so that prompt fidelity can be measured exactly."""

import re
from functools import cache
from itertools import product

import numpy as np

SIDE = 16
COLOURS = {"red": (0.95, 0.1, 0.1), "green": (0.1, 0.85, 0.1), "blue": (0.1, 0.2, 0.95), "yellow": (0.95, 0.9, 0.1)}
SHAPES = ("square", "disc", "cross")
THINGS = tuple(f"{colour} {shape}" for colour, shape in product(COLOURS, SHAPES))
PROMPTS = tuple(f"{one} and {other}" for one, other in product(THINGS, THINGS) if one.split()[0] != other.split()[0])

_SIZES = (5, 6, 7)
_MAX_COLOUR_DISTANCE = 0.35
_MIN_OVERLAP = 0.8


def things_in(text: str) -> list[str]:
    return re.findall("|".join(THINGS), text)


def scene(things: list[str], rng: np.random.Generator) -> np.ndarray:
    """Up to two things that do not touch, on a shaded grey ground. Rows, columns and RGB, from 0 to 1."""
    slope = rng.uniform(-0.1, 0.1, 2) @ np.stack(np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2)).reshape(2, -1)
    pixels = np.repeat((rng.uniform(0.3, 0.6) + slope).reshape(SIDE, SIDE, 1), 3, axis=2)
    while True:
        sizes = rng.choice(_SIZES, len(things))
        corners = rng.integers(0, SIDE - sizes[:, None] + 1, (len(things), 2))
        if len(things) < 2 or (corners[0] > corners[1] + sizes[1]).any() or (corners[1] > corners[0] + sizes[0]).any():
            break
    for thing, size, (top, left) in zip(things, sizes, corners, strict=True):
        colour, shape = thing.split()
        pixels[top : top + size, left : left + size][_stencil(shape, int(size))] = COLOURS[colour]
    return pixels.astype(np.float32)


def things_seen(pixels: np.ndarray) -> list[str]:
    """For each colour, the shape that all its pixels together fit best, if they overlap it by 80%."""
    names, stencils = _placed_stencils()
    seen = []
    for colour, tint in COLOURS.items():
        area = (np.linalg.norm(pixels - tint, axis=-1) < _MAX_COLOUR_DISTANCE).ravel()
        shared = stencils @ area
        overlap = shared / (stencils.sum(1) + area.sum() - shared)
        if overlap.max() >= _MIN_OVERLAP:
            seen.append(f"{colour} {names[overlap.argmax()]}")
    return seen


@cache
def _stencil(shape: str, size: int) -> np.ndarray:
    down, across = np.abs(np.mgrid[:size, :size] - (size - 1) / 2)
    outlines = {
        "square": np.ones((size, size), bool),
        "disc": np.hypot(down, across) < size / 2 - 0.1,
        "cross": np.minimum(down, across) < 1,
    }
    return outlines[shape]


@cache
def _placed_stencils() -> tuple[list[str], np.ndarray]:
    placed = [
        (shape, np.pad(_stencil(shape, size), [(top, SIDE - size - top), (left, SIDE - size - left)]).ravel())
        for shape, size in product(SHAPES, _SIZES)
        for top, left in product(range(SIDE - size + 1), repeat=2)
    ]
    return [shape for shape, _ in placed], np.array([stencil for _, stencil in placed], dtype=np.float32)
