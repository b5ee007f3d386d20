"""Graphs as two tables: a row for each node, and a row for each edge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from truing.core.errors import InputError
from truing.core.wording import count, listed, some
from truing.data.graphs.named_arrays import SPLIT_WORDS
from truing.data.graphs.validation import LocatedArray, RawGraph
from truing.data.tables import Table, read_table
from truing.data.tables.cells import as_text

_IDS = ("id", "node_id", "nodeid", "node", "name")
_LABELS = ("class", "y", "target", "label")  # Gephi's `Label` is a caption, so it is asked last.
_SPLITS = ("split", "set", "subset")
_SOURCES = ("source", "src", "from", "source_id", "src_id", "from_id", "node_1", "node1", "id_1")
_TARGETS = ("target", "dst", "to", "target_id", "dst_id", "to_id", "node_2", "node2", "id_2", "destination")
_BOOLEANS = {"True": True, "1": True, "False": False, "0": False, "": False}
_UNNAMED = ("column 1", "Unnamed: 0")
_MAX_CATEGORIES = 50


def from_tables(node_source: Any, edge_source: Any, label: str | None) -> RawGraph:
    nodes, edges = _read(node_source, "the nodes' DataFrame"), _read(edge_source, "the edges' DataFrame")
    id_column = _required(nodes, _IDS, "each node's id")
    label_column = nodes.column(label) if label else _required(nodes, _LABELS, "the classes", ", or give --label")
    ids = _ids(nodes, id_column)
    notes = [f"{table.name}: {note}" for table in (nodes, edges) for note in table.notes]
    splits, split_columns = _splits(nodes)
    rest = [name for name in nodes.frame if name not in (id_column, label_column, *split_columns)]
    return RawGraph(
        nodes.name,
        features=LocatedArray(_features(nodes, rest, ids, notes), nodes.name),
        labels=LocatedArray(_classes(nodes, label_column), f"{nodes.name}, column {label_column}"),
        edges=LocatedArray(_ends(edges, nodes.name, ids, notes), edges.name),
        splits=splits,
        is_edge_list=True,
        node_names=list(ids),
        notes=notes,
    )


def _read(source: Any, live_name: str) -> Table:
    table = read_table(source)
    return replace(table, name=live_name) if isinstance(source, pd.DataFrame) else table


def _required(table: Table, keys: Sequence[str], what: str, otherwise: str = "") -> str:
    if column := table.first_column(keys):
        return column
    raise InputError(
        f"{table.name} has no column for {what}; it has {some(list(table.frame))}. "
        f"Call that column {listed(keys[:4], ' or ')}{otherwise}."
    )


def _filled(table: Table, column: str) -> pd.Series:
    text = as_text(table.frame[column])
    if (is_empty := text == "").any():
        why = "".join(f" {note}" for note in table.notes if note.startswith(f"The column {column} "))
        raise InputError(f"{table.name}, row {is_empty.idxmax() + 1:,} of the data: {column} names no node.{why}")
    return text


def _ids(nodes: Table, column: str) -> pd.Index:
    ids = pd.Index(_filled(nodes, column))
    if ids.has_duplicates:
        repeated = list(ids[ids.duplicated()].unique())
        raise InputError(f"{nodes.name}: the column {column} repeats {some(repeated)}. Give each node one row.")
    return ids


def _classes(nodes: Table, column: str) -> np.ndarray:
    cells = nodes.frame[column]
    cells = cells.mask(as_text(cells) == "-1")
    codes, classes = pd.factorize(cells, sort=True)
    if len(classes) > max(2, cells.count() / 2):
        raise InputError(
            f"{nodes.name}: the column {column} has {len(classes):,} values in {cells.count():,} rows, so it holds "
            "no classes. Give --label the column that does."
        )
    return codes


def _splits(nodes: Table) -> tuple[dict[str, LocatedArray], list[str]]:
    """From one column that names each node's split, or from a column of truth values for each split."""
    if column := nodes.first_column(_SPLITS):
        names = {word: split for split, words in SPLIT_WORDS.items() for word in words} | {"": "", "none": ""}
        given = _translated(nodes, column, as_text(nodes.frame[column]).str.lower(), names, "train, val or test")
        return {split: LocatedArray(given == split, nodes.name) for split in SPLIT_WORDS}, [column]
    splits, columns = {}, []
    for split, words in SPLIT_WORDS.items():
        if column := nodes.first_column([form.format(word) for word in words for form in ("{}_mask", "is_{}", "{}")]):
            mask = _translated(nodes, column, as_text(nodes.frame[column]), _BOOLEANS, "1 or 0")
            splits[split] = LocatedArray(mask.astype(bool), nodes.name)
            columns.append(column)
    return splits, columns


def _translated(nodes: Table, column: str, text: pd.Series, meanings: dict[str, Any], allowed: str) -> np.ndarray:
    if (is_odd := ~text.isin(list(meanings))).any():
        row = is_odd.idxmax()
        raise InputError(
            f"{nodes.name}, row {row + 1:,} of the data: {column} cannot be {text[row]!r}. "
            f"Write {allowed}, or leave it empty."
        )
    return text.map(meanings).to_numpy()


def _features(nodes: Table, columns: list[str], ids: pd.Index, notes: list[str]) -> np.ndarray:
    cells = nodes.frame[columns]
    numbers = cells.select_dtypes("number")
    # A saved DataFrame's index has no name. As a feature it would tell where in the file a node stands.
    counters = [name for name in numbers.columns[:1] if name in _UNNAMED and numbers[name].dtype.kind == "i"]
    numbers = numbers.drop(columns=counters).dropna(axis="columns", how="all")
    if len(gaps := np.argwhere(numbers.isna().to_numpy())):
        node, column = ids[gaps[0, 0]], numbers.columns[gaps[0, 1]]
        raise InputError(
            f"{nodes.name}: the features have {count(len(gaps), 'gap')}, first in the column {column} at node {node}. "
            "Fill them in, or remove the column."
        )
    texts = cells.select_dtypes(exclude="number")
    categories = [name for name in texts if texts[name].nunique() <= min(_MAX_CATEGORIES, len(ids) / 2)]
    if categories:
        notes.append(f"Each value of {some(categories)} became a feature of its own.")
    if unused := [name for name in columns if name not in numbers and name not in categories]:
        notes.append(f"Left {some(unused)} out of the features, as neither measurements nor a few categories.")
    if numbers.empty and not categories:
        raise InputError(f"{nodes.name} has no features. Add at least one column of numbers.")
    return np.hstack(
        [part.to_numpy(float) for part in (numbers, *(pd.get_dummies(texts[name]) for name in categories))]
    )


def _ends(edges: Table, nodes_name: str, ids: pd.Index, notes: list[str]) -> np.ndarray:
    columns = list(edges.frame)
    if len(columns) != 2 or (edges.first_column(_SOURCES) and edges.first_column(_TARGETS)):
        columns = [_required(edges, _SOURCES, "each edge's source"), _required(edges, _TARGETS, "each edge's target")]
    if unused := [name for name in edges.frame if name not in columns]:
        notes.append(f"Left {some(unused)} out of the edges, of which only the two ends are used.")
    names = np.array([_filled(edges, column) for column in columns], dtype=object)
    ends = ids.get_indexer(names.ravel()).reshape(names.shape)
    if len(wrong := np.flatnonzero((ends < 0).any(axis=0))):
        raise InputError(
            f"{edges.name}: an unknown node is in {count(len(wrong), 'edge')}, first in row {wrong[0] + 1:,} of the "
            f"data. {nodes_name} has no {some(list(dict.fromkeys(names.T[ends.T < 0])))}. "
            "Add such nodes, or remove their edges."
        )
    # Among words, a first row cannot be told from a header. It is an edge if it names two nodes.
    first = ids.get_indexer(columns)
    return np.column_stack([first, ends]) if (first >= 0).all() and not edges.first_column(_SOURCES) else ends
