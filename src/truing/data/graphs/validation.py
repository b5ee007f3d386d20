"""Validating the arrays that any graph reader returns, and building a `Graph` from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from scipy import sparse

from truing.core.errors import InputError, Problems
from truing.core.wording import count, listed, some
from truing.data.graphs.graph import SPLITS, UNLABELLED, Graph

_RANDOM_SPLIT_ENDS = (0.6, 0.8)
_MIN_TO_SPLIT = 10
_NAMED_NODES = 5


@dataclass(frozen=True)
class LocatedArray:
    """An array with its location for error messages, such as "cora.npz, array `x`"."""

    values: np.ndarray
    place: str


@dataclass
class RawGraph:
    name: str
    features: LocatedArray
    labels: LocatedArray
    edges: LocatedArray
    """Sources in the first row, and targets in the second."""
    splits: dict[str, LocatedArray]
    """Node numbers or masks, under the names in `SPLITS`."""
    is_edge_list: bool = False
    """Whether the format usually lists an undirected edge once."""
    node_names: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    def nodes(self, numbers: np.ndarray) -> str:
        names = [self.node_names[number] if self.node_names else str(number) for number in numbers[:_NAMED_NODES]]
        if more := len(numbers) - len(names):
            names.append(f"{more:,} more")
        return f"{'node' if len(numbers) == 1 else 'nodes'} {listed(names)}"


def build_graph(parts: RawGraph, direction: str, train_on: str) -> Graph:
    features = _features(parts)
    size = len(features)
    with Problems() as problems:
        labels = problems.attempt(_labels, parts, size)
        problems.attempt(_refuse_bad_edges, parts.edges, size)
        given = problems.attempt(_given_splits, parts, size)
    assert labels is not None and given is not None  # noqa: PT018 - `problems` has raised otherwise.
    splits = _usable_splits(parts, given, labels, train_on)
    if len(np.unique(labels[splits[0]])) < 2:
        raise InputError(f"{parts.name}: all training nodes are of one class. Give it nodes of at least two.")
    both_ways = direction == "both" or (direction == "auto" and parts.is_edge_list)
    starts, sources = _neighbours(parts, size, both_ways)
    return Graph(parts.name, features, labels, starts, sources, splits[0], splits[1], splits[2], tuple(parts.notes))


def _numbers(given: LocatedArray) -> np.ndarray:
    if given.values.dtype.kind not in "biuf":
        raise InputError(f"{given.place} holds {given.values.dtype.name} values. Give it numbers.")
    return given.values


def _features(parts: RawGraph) -> np.ndarray:
    values, place = _numbers(parts.features), parts.features.place
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or not values.size:
        raise InputError(f"{place} has the shape {values.shape}. Give it a row of features for each node.")
    with np.errstate(over="ignore"):
        features = np.ascontiguousarray(values, dtype=np.float32)
    if len(broken := np.flatnonzero(~np.isfinite(features).all(axis=1))):
        raise InputError(f"{place}: a feature is missing or infinite at {parts.nodes(broken)}. Fill it in.")
    return features


def _labels(parts: RawGraph, size: int) -> np.ndarray:
    values, place = _numbers(parts.labels), parts.labels.place
    if values.shape not in ((size,), (size, 1)):
        raise InputError(
            f"{place} has the shape {values.shape}, and the graph has {count(size, 'node')}. "
            "Give one class number for each node, or -1 where it has none."
        )
    values = np.nan_to_num(values.ravel().astype(float), nan=UNLABELLED)
    if len(odd := np.flatnonzero((values % 1 != 0) | (values >= size))):
        raise InputError(
            f"{place}: {values[odd[0]]:g}, at {parts.nodes(odd[:1])}, is no class. "
            "Number the classes from 0, and give -1 for none."
        )
    return np.maximum(values, UNLABELLED).astype(np.int64)


def _unknown(values: np.ndarray, size: int) -> np.ndarray:
    is_known = (values >= 0) & (values < size)
    return ~(is_known & (values == np.floor(values)) if values.dtype.kind == "f" else is_known)


def _refuse_bad_edges(edges: LocatedArray, size: int) -> None:
    ends = _numbers(edges)
    if not ends.size:
        raise InputError(f"{edges.place} holds no edges. Add them.")
    if ends.ndim != 2 or len(ends) != 2:
        raise InputError(f"{edges.place} has the shape {ends.shape}. Give it two rows: the sources, and the targets.")
    if len(wrong := np.flatnonzero(_unknown(ends, size).any(axis=0))):
        source, target = (str(end).removesuffix(".0") for end in ends[:, wrong[0]])
        raise InputError(
            f"{edges.place}: an unknown node is in {count(len(wrong), 'edge')}, first in edge {wrong[0] + 1:,}, from "
            f"{source} to {target}. The nodes are 0 to {size - 1}. Number them from 0, or remove such edges."
        )


def _members(split: LocatedArray, size: int) -> np.ndarray:
    values = _numbers(split)
    if values.size != max(values.shape, default=1) and values.size:
        raise InputError(f"{split.place} has the shape {values.shape}, as for several splits. Give one of them.")
    values = values.ravel()
    if values.dtype == bool or (len(values) == size and np.isin(values, (0, 1)).all()):
        if len(values) != size:
            raise InputError(f"{split.place} is a mask of {len(values):,} nodes, and the graph has {size:,}.")
        return np.flatnonzero(values)
    if len(wrong := values[_unknown(values, size)]):
        raise InputError(f"{split.place} names the unknown node {wrong[0]}. The nodes are 0 to {size - 1}.")
    return np.unique(values).astype(np.int64)


def _given_splits(parts: RawGraph, size: int) -> dict[str, np.ndarray]:
    members = {name: _members(split, size) for name, split in parts.splits.items()}
    with Problems() as problems:
        for one, other in combinations(members, 2):
            if len(shared := np.intersect1d(members[one], members[other])):
                problems.add(
                    f"{parts.name}: the {one} and {other} splits overlap, in {parts.nodes(shared)}. "
                    "Put each node in one split at most."
                )
    return members


def _usable_splits(
    parts: RawGraph, given: dict[str, np.ndarray], labels: np.ndarray, train_on: str
) -> list[np.ndarray]:
    labelled = np.flatnonzero(labels != UNLABELLED)
    if not given:
        if len(labelled) < _MIN_TO_SPLIT:
            raise InputError(f"{parts.name} has {count(len(labelled), 'labelled node')}. Label more of them.")
        parts.notes.append("The graph has no splits, so its labelled nodes were divided 60:20:20 at random.")
        order = np.random.default_rng(0).permutation(labelled)
        return [np.sort(part) for part in np.split(order, [int(end * len(order)) for end in _RANDOM_SPLIT_ENDS])]
    splits = {name: np.intersect1d(given.get(name, labelled[:0]), labelled) for name in SPLITS}
    if left_out := sum(map(len, given.values())) - sum(map(len, splits.values())):
        parts.notes.append(f"Left {count(left_out, 'unlabelled node')} out of the splits.")
    spare = np.setdiff1d(labelled, np.concatenate(list(splits.values())))
    if train_on == "rest":
        splits["training"] = np.union1d(splits["training"], spare)
    elif len(spare):
        parts.notes.append(f"No split holds {count(len(spare), 'labelled node')}, which --train-on rest would use.")
    if empty := [name for name, members in splits.items() if not len(members)]:
        raise InputError(
            f"{parts.name} has no labelled {some(empty)} nodes. Give all three splits, or none to have them drawn."
        )
    return list(splits.values())


def _neighbours(parts: RawGraph, size: int, both_ways: bool) -> tuple[np.ndarray, np.ndarray]:
    kind = np.int32 if size < 2**31 else np.int64
    sources, targets = parts.edges.values.astype(kind)
    if loops := int((sources == targets).sum()):
        parts.notes.append(f"Left out {count(loops, 'edge')} from a node to itself. Each network adds its own.")
        sources, targets = sources[sources != targets], targets[sources != targets]
    if not len(sources):
        raise InputError(f"{parts.edges.place} holds no edge between two nodes. Add some.")
    matrix = sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), shape=(size, size))
    if repeats := len(sources) - matrix.nnz:
        parts.notes.append(f"Counted {count(repeats, 'repeated edge')} once.")
    if both_ways:
        listed_edges, matrix = matrix.nnz, matrix + matrix.T
        if added := matrix.nnz - listed_edges:
            parts.notes.append(f"Added the reverse of {count(added, 'edge')}, which --direction given would not.")
    matrix.sort_indices()
    return matrix.indptr.astype(np.int64), matrix.indices.astype(kind)
