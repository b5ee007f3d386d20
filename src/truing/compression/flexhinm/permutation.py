"""Gyro-Permutation (Yu et al., arXiv 2407.20496): sample from each partition, cluster the samples, and assign them.

Partitions trade only within a pool, which is resampled in each round. So the cost is linear in the matrix's size,
where one assignment over all partitions would be cubic.
"""

from itertools import cycle, islice

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from truing.compression.flexhinm.regions import lost_in_groups
from truing.models.packed.layout import GROUP, entries_at_once, vectors

_SAMPLE_SIZES = (8, 1, 4, 1, 2, 1, 1)
MAX_ROUNDS, _PATIENCE = 20, 3
_MIN_GAIN = 0.002  # As a share of the loss. A round of the input permutation that gains less counts as none.
_POOL = 32
_CLUSTERING_ROUNDS = 3


def permute_rows(importance: torch.Tensor, tile_rows: int, surviving: int, rng: np.random.Generator) -> torch.Tensor:
    """An order of the rows under which each tile loses less by keeping only its best `surviving` vectors."""
    outputs, inputs = importance.shape
    order = np.arange(outputs)
    tiles = np.split(order, range(tile_rows, outputs, tile_rows))  # Views, which the trades change in place.
    for limit in islice(cycle(_SAMPLE_SIZES), MAX_ROUNDS if len(tiles) > 1 and surviving < inputs else 0):
        size = min(limit, max(1, tile_rows // 2))
        trading = [tiles[at] for at in rng.permutation(len(tiles)) if len(tiles[at]) >= size]
        pools = -(-len(trading) // _POOL)
        for pool in range(pools):
            _trade_rows(importance, trading[pool::pools], size, inputs - surviving, rng)
    return torch.from_numpy(np.concatenate([np.sort(tile) for tile in tiles])).to(importance.device)


def permute_columns(tiles: torch.Tensor, groups: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """The same vectors of each tile, in groups that lose less to 2:4 pruning."""
    count = groups.shape[1]
    if count < 2:
        return groups
    pools = -(-count // _POOL)
    trading = count // pools * pools
    strengths = tiles.sum(-1)
    loss = float(lost_in_groups(tiles, groups).sum())
    idle = 0
    for turn in range(MAX_ROUNDS):
        groups = groups[:, torch.from_numpy(rng.permutation(count))]
        # Every group offers its member of the same rank, since a strong vector seldom gains in a weak one's place.
        by_strength = strengths.gather(1, groups.flatten(1)).view_as(groups).argsort(dim=2, stable=True)
        groups = groups.gather(2, by_strength).roll(turn, 2)
        members = vectors(tiles, groups[:, :trading]).view(len(tiles) * pools, -1, GROUP, tiles.shape[-1])
        costs = _swap_costs(members)
        chosen = np.stack([linear_sum_assignment(pool)[1] for pool in costs])
        gain = float(costs.trace(axis1=1, axis2=2).sum() - np.take_along_axis(costs, chosen[..., None], 2).sum())
        offered = groups[:, :trading, 0].reshape(chosen.shape)
        groups[:, :trading, 0] = offered.gather(1, torch.from_numpy(chosen).to(groups.device)).view(len(tiles), -1)
        loss -= gain
        idle = 0 if gain > _MIN_GAIN * loss else idle + 1
        if idle == _PATIENCE:
            break
    return groups.sort(2).values


def balanced_clusters(profiles: torch.Tensor, size: int, rng: np.random.Generator) -> np.ndarray:
    """K-means with `size` members in each cluster: the members are assigned to that many copies of each centre."""
    members = rng.permutation(len(profiles)).reshape(-1, size)
    centres = profiles[members[:, 0]]
    for _ in range(_CLUSTERING_ROUNDS if size > 1 else 0):
        # Each member and each copy is used once, so their own lengths add the same to every assignment.
        likeness = (centres @ profiles.T).cpu().numpy().repeat(size, 0)
        members = linear_sum_assignment(likeness, maximize=True)[1].reshape(-1, size)
        centres = profiles[members].mean(1)
    return members


def _trade_rows(
    importance: torch.Tensor, tiles: list[np.ndarray], size: int, pruned: int, rng: np.random.Generator
) -> None:
    """Reassigns `size` rows of each tile, if that lowers the loss."""
    for tile in tiles:
        rng.shuffle(tile)
    samples = np.stack([tile[:size] for tile in tiles])
    profiles = functional.normalize(importance[samples.ravel()].sqrt(), dim=1)
    clusters = samples.ravel()[balanced_clusters(profiles, size, rng)]
    rests = torch.stack([importance[tile[size:]].sum(0) for tile in tiles])
    offers = importance[clusters].sum(1)
    costs = np.stack([_lowest_sums(rest + offers, pruned) for rest in rests])
    chosen = linear_sum_assignment(costs)
    if costs[chosen].sum() >= _lowest_sums(rests + importance[samples].sum(1), pruned).sum():
        return
    for tile, cluster in zip(tiles, clusters[chosen[1]], strict=True):
        tile[:size] = cluster


def _lowest_sums(rows: torch.Tensor, count: int) -> np.ndarray:
    return np.partition(rows.cpu().numpy(), count - 1)[:, :count].sum(1, dtype=float)


def _swap_costs(members: torch.Tensor) -> np.ndarray:
    """What group i of each pool loses with the first member of group j in place of its own, less what is the same."""
    offered, a, b, c = members.unbind(2)
    # Of the three that stay, the lowest always goes. The middle one goes with it, unless the newcomer is lower.
    middle = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
    pools = max(1, entries_at_once(members.device) // (middle[0].numel() * middle.shape[1]))
    parts = zip(middle.split(pools), offered.split(pools), strict=True)
    return (
        torch.cat([torch.minimum(own[:, :, None], new[:, None]).sum(-1) for own, new in parts]).cpu().double().numpy()
    )
