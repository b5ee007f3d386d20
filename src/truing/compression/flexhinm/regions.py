"""The three regions of a matrix, and the search for their boundaries. `tiles` holds importance, as `tiled` lays it out.

Sums count the importance that is lost. A few columns can hold nearly all of it, and would drown the rest in float32.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from truing.models.packed.layout import GROUP, KEPT_OF_GROUP, vectors

_MAX_EXHAUSTIVE = 32
_FIRST_SPANS = 8


def max_groups(inputs: int, kept: int) -> int:
    """A group takes the place of two dense vectors and two pruned ones, so the scarcer kind sets the limit."""
    return min(kept, inputs - kept) // KEPT_OF_GROUP


def rank_columns(tiles: torch.Tensor) -> torch.Tensor:
    """Each tile's columns, from its most important vector to its least."""
    return tiles.sum(-1).argsort(dim=1, descending=True, stable=True)


def split_regions(ranks: torch.Tensor, kept: int, count: int, *, paired: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The dense columns and `count` groups, for rows that keep `kept` weights."""
    start = kept - KEPT_OF_GROUP * count
    return ranks[:, :start].sort(1).values, form_groups(ranks[:, start : start + GROUP * count], paired=paired)


def form_groups(ranks: torch.Tensor, *, paired: bool) -> torch.Tensor:
    """2:4 groups of adjacent columns or, if `paired`, of the strongest two with the weakest two, and so on inwards."""
    tiles, count = len(ranks), ranks.shape[1] // GROUP
    if not paired:
        return ranks.sort(1).values.view(tiles, count, GROUP)
    strong, weak = ranks[:, : KEPT_OF_GROUP * count], ranks[:, KEPT_OF_GROUP * count :].flip(1)
    return torch.cat([half.reshape(tiles, count, KEPT_OF_GROUP) for half in (strong, weak)], 2)


def lost_in_groups(tiles: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """For each group, the sum over its rows of their two lowest entries."""
    a, b, c, d = vectors(tiles, groups).unbind(2)
    return torch.minimum(torch.minimum(a + b, c + d), torch.minimum(a, b) + torch.minimum(c, d)).sum(-1)


def best_pairs(scores: torch.Tensor) -> torch.Tensor:
    """True for the highest two of each four along the third axis. Of equals, the first wins."""
    members = scores.unbind(2)
    beaten = torch.zeros_like(scores, dtype=torch.uint8)
    for first in range(GROUP):
        for second in range(first + 1, GROUP):
            first_wins = members[first] >= members[second]
            beaten[:, :, second] += first_wins
            beaten[:, :, first] += ~first_wins
    return beaten < KEPT_OF_GROUP


def search_boundary(tiles: torch.Tensor, ranks: torch.Tensor, kept: int, limit: int, *, paired: bool) -> int:
    """The number of groups, up to `limit`, that loses least. Of equals the fewest: dense vectors need no index."""

    if paired:
        # One more group leaves the others as they are, so one pass scores every boundary.
        members = vectors(tiles, split_regions(ranks, kept, limit, paired=True)[1])
        gains = members[:, :, KEPT_OF_GROUP:].amax(2) > members[:, :, :KEPT_OF_GROUP].amin(2)
        gaining = gains.any(2).any(0).nonzero()
        return limit - int(gaining[0]) if len(gaining) else 0

    strengths = tiles.sum(-1).gather(1, ranks).cpu().double()

    def lost(count: int) -> float:
        in_groups = lost_in_groups(tiles, split_regions(ranks, kept, count, paired=False)[1]).cpu().double().sum()
        return float(in_groups + strengths[:, kept + KEPT_OF_GROUP * count :].sum())

    return grid_search(range(limit + 1), lost)


def grid_search(boundaries: Sequence[int], loss: Callable[[int], float]) -> int:
    """Tries all of a few boundaries. Of many it tries both ends and a grid between, then closes in on the best.

    The loss is only roughly convex, so a search that stopped at its first rise could stop too soon.
    """

    @cache
    def score(at: int) -> tuple[float, int]:
        return loss(boundaries[at]), at

    last = len(boundaries) - 1
    stride = 1 if last <= _MAX_EXHAUSTIVE else -(-last // _FIRST_SPANS)
    best = min([*range(0, last, stride), last], key=score)
    while stride > 1:
        stride = -(-stride // 2)
        best = min([max(0, best - stride), best, min(last, best + stride)], key=score)
    return boundaries[best]
