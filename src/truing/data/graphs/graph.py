"""A graph as a subject."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Work

UNLABELLED = -1
SPLITS = ("training", "validation", "test")
_VALUES_PER_SECOND = 400_000_000


@dataclass(eq=False)
class Graph:
    """A graph in CSR form: node `i` receives from `sources[starts[i] : starts[i + 1]]`, with no repeat or self-loop."""

    name: str
    features: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    starts: np.ndarray = field(repr=False)
    sources: np.ndarray = field(repr=False)
    training: np.ndarray = field(repr=False)
    validation: np.ndarray = field(repr=False)
    test: np.ndarray = field(repr=False)
    notes: tuple[str, ...] = ()
    """Notes for the report on what the reader changed or left out."""

    kind = "graph"
    capabilities = frozenset({Capability.GRAPH})

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def largest_degree(self) -> int:
        return int(self.degrees.max())

    @cached_property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def fingerprint(self) -> str:
        """The same for the same graph in any format, and for any order of its edges."""
        arrays = (self.features, self.labels, self.starts, self.sources, self.training, self.validation, self.test)
        return fingerprint([(array.shape, hashlib.sha256(array.data).hexdigest()) for array in arrays])

    def describe(self) -> dict[str, Any]:
        nodes, features = self.features.shape
        has_edge = self.degrees > 0
        has_edge[self.sources] = True
        return {
            "nodes": nodes,
            "edges": len(self.sources),
            "features": features,
            "classes": self.classes,
            "mean_degree": round(len(self.sources) / nodes, 1),
            "largest_degree": self.largest_degree,
            "isolated_nodes": int((~has_edge).sum()),
            "unlabelled_nodes": int((self.labels == UNLABELLED).sum()),
            "splits": {split: len(getattr(self, split)) for split in SPLITS},
        }

    def seconds(self, work: Work) -> float:
        """On a graph, a token is one value that a node or an edge carries through the network."""
        return (work.trained_tokens + work.read_tokens / 2) / _VALUES_PER_SECOND

    def release(self) -> None:
        """The arrays stay, since a live graph cannot be opened again."""
