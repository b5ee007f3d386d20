"""The graph as a kind of subject. Imports neither torch nor pandas."""

import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from truing.core.components import Priority, SubjectKind
from truing.core.files import user_path
from truing.core.settings import Source, Trait
from truing.core.subjects import Capability
from truing.data.files import is_pandas
from truing.data.graphs.detection import ogb_folder, table_pairs
from truing.data.settings import Name


class GraphKind(SubjectKind):
    """A graph with labelled nodes: an .npz archive, tables of nodes and edges, an OGB folder, or PyG's Data."""

    name = "graph"
    priority = Priority.CONTENT
    implementation = "truing.data.graphs.loading:open_graph"
    usual_checks = ("batching",)
    offers = frozenset({Capability.GRAPH})
    second_half = "edges"

    edges: Annotated[Source, Trait.NOT_IN_CONFIG] = None
    """The table of edges, where the subject is the table of nodes. A pair like nodes.csv and edges.csv needs none."""
    label: Name | None = None
    """The column that holds each node's class."""
    split: Name | None = None
    """The folder under split/ to use, where an OGB data set has several."""
    direction: Literal["auto", "given", "both"] = "auto"
    """Whether messages pass along each edge as given, or both ways. By default, both ways for tables and OGB."""
    train_on: Literal["split", "rest"] = "split"
    """The training nodes: those of the graph's split, or all labelled nodes outside validation and test."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            path = user_path(target)
            if path.suffix.lower() == ".npz":
                from truing.data.arrays import array_names

                return "edge_index" in array_names(path)
            return bool(ogb_folder(path) or table_pairs(path))
        if isinstance(target, tuple):
            return len(target) == 2 and all(map(_may_be_a_table, target))
        pyg = sys.modules.get("torch_geometric.data")  # Whoever holds a `Data` has imported it.
        if pyg and isinstance(target, pyg.Data | pyg.HeteroData):
            return True
        is_open = Capability.GRAPH in getattr(target, "capabilities", ())
        return is_open or (isinstance(target, Mapping) and "edge_index" in target)

    @classmethod
    def takes_on_request(cls, target: Any) -> bool:
        """Accepts any path or DataFrame, so that the error can say what it lacks to be a graph."""
        return isinstance(target, str | os.PathLike) or is_pandas(target)


def _may_be_a_table(half: Any) -> bool:
    return user_path(half).suffix.lower() != ".npz" if isinstance(half, str | os.PathLike) else is_pandas(half)
