"""Choosing a matrix's sparsity layout from its importance scores: in one shot, or by narrowing an earlier layout."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import torch

from truing.compression.flexhinm.permutation import permute_columns, permute_rows
from truing.compression.flexhinm.regions import (
    best_pairs,
    form_groups,
    grid_search,
    lost_in_groups,
    max_groups,
    rank_columns,
    search_boundary,
    split_regions,
)
from truing.compression.flexhinm.settings import FlexHinmOptions
from truing.compression.pruners import inverse_diagonal
from truing.models.packed.layout import GROUP, KEPT_OF_GROUP, Layout, tiled, vectors


def importance_of(weight: torch.Tensor, input_stats: torch.Tensor | None, score: str) -> torch.Tensor:
    """`input_stats` is the inputs' Gram matrix, or its diagonal. Without it, every score is that of magnitude."""
    squares = weight.float().square()
    if input_stats is None or score == "magnitude":
        return squares
    if score == "obs":
        return squares / (2 * inverse_diagonal(input_stats))
    return squares * (input_stats.diagonal() if input_stats.ndim == 2 else input_stats)


def kept_counts(shapes: Mapping[str, torch.Size], share: Fraction) -> dict[str, int]:
    """The weights that each row of each matrix keeps. What rounding adds to one matrix is taken from the next."""
    counts, owed = {}, Fraction(0)
    for name, (outputs, inputs) in shapes.items():
        exact = (1 - share) * inputs
        counts[name] = min(math.ceil(exact), max(1, math.floor(exact), round(exact + owed / outputs)))
        owed += (exact - counts[name]) * outputs
    return counts


def choose_layout(importance: torch.Tensor, kept: int, settings: FlexHinmOptions, rng: np.random.Generator) -> Layout:
    outputs, inputs = importance.shape
    limit = 0 if settings.regions == "vectors" else max_groups(inputs, kept)
    rows = torch.arange(outputs, device=importance.device)
    if settings.permute:
        surviving = kept + KEPT_OF_GROUP * limit
        rows = permute_rows(importance, settings.tile_rows, surviving if surviving < inputs - 1 else kept, rng)
    tiles = tiled(importance, rows, min(outputs, settings.tile_rows))
    ranks = rank_columns(tiles)
    is_free = settings.regions == "flexible"
    count = search_boundary(tiles, ranks, kept, limit, paired=settings.permute) if is_free else limit
    dense, groups = split_regions(ranks, kept, count, paired=settings.permute)
    if settings.permute:
        groups = permute_columns(tiles, groups, rng)
    return Layout(inputs, rows, dense, groups, best_pairs(vectors(tiles, groups)))


def unpermuted(importance: torch.Tensor, layout: Layout) -> Layout:
    """The layout with the same numbers of vectors in each region, had nothing been permuted."""
    rows = layout.rows.sort().values
    tiles = tiled(importance, rows, layout.tile_rows)
    dense, groups = split_regions(rank_columns(tiles), layout.kept_in_a_row, layout.groups.shape[1], paired=False)
    return Layout(layout.inputs, rows, dense, groups, best_pairs(vectors(tiles, groups)))


def narrow_layout(
    importance: torch.Tensor, old: Layout, kept: int, settings: FlexHinmOptions, rng: np.random.Generator
) -> tuple[Layout, torch.Tensor]:
    """A layout inside `old`, and which of its groups are new. Rows stay in their tiles, and groups stay or go whole.

    `kept` must be lower than that of `old` by an even number, since a group holds two weights of a row.
    """
    tiles = tiled(importance * old.mask(), old.rows, old.tile_rows)
    strengths = tiles.sum(-1)
    ranks = old.dense.gather(1, strengths.gather(1, old.dense).argsort(dim=1, descending=True, stable=True))
    had_dense, had_groups = ranks.shape[1], old.groups.shape[1]

    def worth(groups: torch.Tensor) -> torch.Tensor:
        return strengths.gather(1, groups.flatten(1)).view_as(groups).sum(2) - lost_in_groups(tiles, groups)

    def formed(dense: int, count: int) -> torch.Tensor:
        fresh = min(count, (had_dense - dense) // GROUP)
        return form_groups(ranks[:, dense : dense + GROUP * fresh], paired=settings.permute)

    old_worth = worth(old.groups)

    def retained(count: int) -> float:
        dense = kept - KEPT_OF_GROUP * count
        best = torch.cat([old_worth, worth(formed(dense, count))], 1).topk(count).values
        return float(best.cpu().double().sum() + strengths.gather(1, ranks[:, :dense]).cpu().double().sum())

    counts = [
        count
        for count in range(kept // KEPT_OF_GROUP + 1)
        if (spare := had_dense - kept + KEPT_OF_GROUP * count) >= 0 and count <= had_groups + spare // GROUP
    ]
    fixed = {"vectors": counts[0], "hinm": counts[-1]}
    count = fixed[settings.regions] if settings.regions in fixed else grid_search(counts, lambda one: -retained(one))
    dense = kept - KEPT_OF_GROUP * count
    new = formed(dense, count)
    new = permute_columns(tiles, new, rng) if settings.permute else new
    chosen = torch.cat([old_worth, worth(new)], 1).topk(count).indices.sort(1).values
    each = torch.arange(len(tiles), device=tiles.device)[:, None]
    groups = torch.cat([old.groups, new], 1)[each, chosen]
    pairs = torch.cat([old.kept, best_pairs(vectors(tiles, new))], 1)[each, chosen]
    return Layout(old.inputs, old.rows, ranks[:, :dense].sort(1).values, groups, pairs), chosen >= had_groups
