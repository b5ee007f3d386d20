"""Steering sites (layer, token position and strength), and how the best one is chosen."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from truing.behavior.planning.settings import Position
from truing.core.errors import InputError
from truing.core.evidence import Row

_DEFAULT_LAYERS = 6
_MAX_DEPTH = 0.8  # The paper's code steers here when it has no search to go by.


class Site(NamedTuple):
    layer: int
    position: Position
    strength: float

    def __str__(self) -> str:
        return f"the {self.position.replace('-', ' ')} after block {self.layer}, at strength {self.strength:g}"


def layers_to_search(given: Sequence[str], blocks: int, model: str) -> list[int]:
    if list(given) == ["all"]:
        return list(range(blocks))
    default = (int(_MAX_DEPTH * blocks) * step // (_DEFAULT_LAYERS - 1) for step in range(_DEFAULT_LAYERS))
    layers = sorted(set(map(int, given) if given else default))
    if layers[-1] >= blocks:
        raise InputError(f"--layers names block {layers[-1]}, and those of {model} go from 0 to {blocks - 1}.")
    return layers


def site_scores(rows: Iterable[Row]) -> dict[Site, float | None]:
    """The mean gain in log-probability of the target's endings, less any gain that the source's endings share.

    A vector that only makes the model less sure helps both. None stands for scores that are not finite.
    """
    changes: dict[Site, list[list[float]]] = {}
    for row in rows:
        for layer, position, strength, *change in row["sites"]:
            changes.setdefault(Site(layer, position, strength), []).append(change)
    return {
        site: None
        if any(None in change for change in found)
        else fmean(target for _, target in found) - max(0.0, fmean(source for source, _ in found))
        for site, found in changes.items()
    }


def best_site(scores: dict[Site, float | None]) -> Site:
    # Rounding keeps the noise of batching from deciding between sites that do the same.
    return max(scores, key=lambda site: (scores[site] is not None, round(scores[site] or 0.0, 4)))
