"""Loading a `Graph` from a path or a Python object."""

import os
from collections.abc import Mapping
from typing import Any

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.wording import some
from truing.data.arrays import read_arrays
from truing.data.files import is_pandas
from truing.data.graphs.detection import ogb_folder, table_pairs
from truing.data.graphs.graph import Graph
from truing.data.graphs.named_arrays import from_arrays, from_data
from truing.data.graphs.ogb import from_ogb
from truing.data.graphs.settings import GraphKind
from truing.data.graphs.tabular import from_tables
from truing.data.graphs.validation import RawGraph, build_graph


def open_graph(settings: GraphKind, target: Any) -> Graph:
    return build_graph(_parts(settings, target), settings.direction, settings.train_on)


def _parts(settings: GraphKind, target: Any) -> RawGraph:
    path = user_path(target) if isinstance(target, str | os.PathLike) else None
    raw = ogb_folder(path) if path else None
    pairs = table_pairs(path) if path and not raw else []
    if isinstance(target, tuple):
        pairs = [target]
    is_other_file = path is not None and not (raw or pairs) and path.suffix.lower() != ".npz"
    if is_other_file or is_pandas(target):
        raise InputError(
            f"{path or 'This DataFrame'} {'does not exist' if path and not path.exists() else 'is no whole graph'}. "
            "Give an .npz archive, an OGB folder, or a table of nodes with its --edges."
        )
    if settings.label and not pairs:
        raise InputError("--label names a column of a table of nodes, and this graph has none. Drop the option.")
    if settings.split and not raw:
        raise InputError("--split names a split of an OGB folder, and this graph is none. Drop the option.")
    if raw:
        return from_ogb(raw, settings.split)
    if len(pairs) > 1:
        raise InputError(f"{path} holds several graphs. Name one of {some([nodes.name for nodes, _ in pairs])}.")
    if pairs:
        return from_tables(pairs[0][0], pairs[0][1], settings.label)
    if path:
        return from_arrays(read_arrays(path), str(path))
    return from_arrays(target, "arrays") if isinstance(target, Mapping) else from_data(target)
