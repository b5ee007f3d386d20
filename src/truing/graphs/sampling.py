"""Uniform neighbour sampling on CSR arrays, with the meaning that PyG's `NeighborLoader` gives it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from truing.data.graphs.graph import Graph
from truing.graphs.settings import ALL

_UNSEEN = -1


@dataclass(frozen=True)
class Batch:
    """A subgraph. All but `nodes` are positions in `nodes`, and `targets` is sorted."""

    nodes: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    seeds: np.ndarray
    fan_out: int = ALL

    @property
    def size(self) -> int:
        return len(self.nodes) + len(self.sources)


def whole_graph(graph: Graph, seeds: np.ndarray) -> Batch:
    nodes = np.arange(len(graph.labels))
    return Batch(nodes, graph.sources, np.repeat(nodes, graph.degrees), seeds)


class Sampler:
    """No step of `sample` looks at more of the graph than the edges that it returns."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # Each node's position in the batch at hand. It is allocated once, and wiped only where it was written.
        self._position = np.full(len(graph.labels), _UNSEEN, dtype=graph.sources.dtype)

    def sample(self, seeds: np.ndarray, fan_out: int, hops: int, rng: np.random.Generator) -> Batch:
        """The distinct `seeds` come first. Each node samples its neighbours once, at the hop after it is found."""
        found, sources, targets = [seeds], [], []
        self._position[seeds] = np.arange(len(seeds))
        size = len(seeds)
        for _ in range(hops):
            frontier = found[-1]
            neighbours, counts = self._sample_neighbours(frontier, fan_out, rng)
            targets.append(np.arange(size - len(frontier), size).repeat(counts))
            found.append(self._place(neighbours, size))
            sources.append(self._position.take(neighbours))
            size += len(found[-1])
        nodes = np.concatenate(found)
        self._position[nodes] = _UNSEEN
        return Batch(nodes, np.concatenate(sources), np.concatenate(targets), np.arange(len(seeds)), fan_out)

    def epochs(self, batch_size: int, fan_out: int, hops: int, rng: np.random.Generator) -> Iterator[Batch]:
        """Batches without end. Each pass over the training nodes is shuffled, and keeps its last, short batch."""
        while True:
            order = rng.permutation(self._graph.training)
            size = len(order) if batch_size == ALL else batch_size
            for start in range(0, len(order), size):
                yield self.sample(order[start : start + size], fan_out, hops, rng)

    def _sample_neighbours(
        self, nodes: np.ndarray, fan_out: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each node's sampled neighbours, concatenated, and their counts."""
        starts = self._graph.starts.take(nodes)
        degrees = self._graph.starts.take(nodes + 1) - starts
        counts = sampled_degrees(degrees, fan_out)
        (crowded,) = (degrees > counts).nonzero()
        if 0 < len(crowded) == len(nodes):  # As is usual on a dense graph.
            edges = (starts + _sample_distinct(degrees, fan_out, rng)).T.ravel()
        else:
            firsts = counts.cumsum() - counts
            edges = (starts - firsts).repeat(counts)
            edges += np.arange(len(edges))
            if len(crowded):
                places = firsts.take(crowded) + np.arange(fan_out)[:, None]
                edges[places] = starts.take(crowded) + _sample_distinct(degrees.take(crowded), fan_out, rng)
        return self._graph.sources.take(edges).astype(np.intp), counts

    def _place(self, neighbours: np.ndarray, size: int) -> np.ndarray:
        """Gives the next positions to the nodes that are new, and returns them. It needs no sorting."""
        unseen = neighbours.compress(self._position.take(neighbours) == _UNSEEN)
        turns = np.arange(len(unseen), dtype=self._position.dtype)
        self._position[unseen] = turns  # Of a node's turns, exactly one is left standing.
        new = unseen.compress(self._position.take(unseen) == turns)
        self._position[new] = np.arange(size, size + len(new))
        return new


def sampled_degrees(degrees: np.ndarray, fan_out: int) -> np.ndarray:
    return degrees if fan_out == ALL else np.minimum(degrees, fan_out)


def _sample_distinct(degrees: np.ndarray, amount: int, rng: np.random.Generator) -> np.ndarray:
    """For each degree, a column of distinct numbers below it. Floyd's method, whose cost ignores a hub's size."""
    tops = degrees.astype(np.int32) + np.arange(-amount, 0, dtype=np.int32)[:, None]
    chosen = (rng.random(tops.shape) * (tops + 1)).astype(np.int32)
    for turn in range(1, amount):
        row = chosen[turn]
        np.putmask(row, np.logical_or.reduce(chosen[:turn] == row), tops[turn])
    return chosen
