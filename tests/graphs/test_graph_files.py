"""One graph in every format, and the faults that each can have."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

import truing
from truing.core.errors import InputError
from truing.data.graphs.detection import table_pairs
from truing.run.loading import kind_of

X = np.arange(16).reshape(8, 2) / 4
Y = np.array([0, 1, 0, 1, 0, 1, -1, 0])
PAIRS = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [0, 6]])
SPLITS = {"train": [0, 1, 7], "valid": [2, 3], "test": [4, 5]}
ARRAYS = {"x": X, "y": Y, "edge_index": np.hstack([PAIRS.T, PAIRS.T[::-1]])} | {
    f"{name}_idx": nodes for name, nodes in SPLITS.items()
}
NAMES = np.array(list("abcdefgh"))
NODES = pd.DataFrame(
    {
        "id": NAMES,
        "width": X[:, 0],
        "height": X[:, 1],
        "label": np.array(["cat", "dog", ""])[Y],
        "split": ["train", "train", "val", "Valid", "test", "test", "", "train"],
    }
)
EDGES = pd.DataFrame(NAMES[PAIRS], columns=["source", "target"])


def is_the_graph(subject, **options):
    return truing.load(subject, **options).fingerprint() == truing.load(ARRAYS).fingerprint()


def save_ogb(split="time", labels=Y):
    files = {"raw/edge": PAIRS, "raw/node-feat": X, "raw/node-label": np.where(labels < 0, np.nan, labels)}
    for name, values in (files | {f"split/{split}/{name}": nodes for name, nodes in SPLITS.items()}).items():
        Path("ogb", name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(values).to_csv(f"ogb/{name}.csv.gz", header=False, index=False)


def test_isolated_and_unlabelled_nodes_are_normal():
    with Path("GRAPH.NPZ").open("wb") as file:
        np.savez(file, **ARRAYS | {"test_idx": [4, 5, 6]})
    graph = truing.load("GRAPH.NPZ")
    assert is_the_graph(graph)
    assert graph.describe().items() >= {"edges": 12, "classes": 2, "isolated_nodes": 1, "unlabelled_nodes": 1}.items()
    assert graph.notes == ("Left 1 unlabelled node out of the splits.",)


def test_a_data_object_with_masks():
    masks = {f"{name}_mask": torch.isin(torch.arange(8), torch.tensor(nodes)) for name, nodes in SPLITS.items()}
    edges = torch.tensor(ARRAYS["edge_index"])
    assert is_the_graph(Data(torch.tensor(X).bfloat16(), edges, y=torch.tensor(Y)[:, None], **masks))
    with pytest.raises(InputError, match="to_homogeneous"):
        truing.load(HeteroData())


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=30))
def test_neighbours_are_the_distinct_other_sources_of_a_node(pairs):
    pairs = [(0, 1), *pairs]
    graph = truing.load(ARRAYS | {"edge_index": np.array(pairs).T})
    for node in range(8):
        expected = sorted({source for source, target in pairs if target == node != source})
        assert list(graph.sources[graph.starts[node] : graph.starts[node + 1]]) == expected


def test_a_pair_of_tables_is_found_by_its_names_or_named(write):
    write("pets/Pet_Nodes.CSV", "\ufeff" + NODES.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"))
    write("pets/pet_edges.tsv", EDGES[["target", "source"]].assign(weight=1).to_csv(index=False, sep="\t"))
    assert is_the_graph("pets/pet_edges.tsv")
    pair = [(Path("pets/Pet_Nodes.CSV"), Path("pets/pet_edges.tsv"))]
    assert table_pairs(Path("pets")) == table_pairs(pair[0][0]) == pair
    NODES.rename(columns={"label": "Kind"}).to_csv("pets.csv")
    EDGES.to_csv("friends.csv", index=False, header=False)
    assert is_the_graph("pets.csv", edges="friends.csv", label="kind")
    assert kind_of("pets.csv").name == "table"
    with pytest.raises(InputError, match=r"pets\.csv is no whole graph.*--edges"):
        truing.check("batching", "pets.csv")
    assert len(truing.load(NODES, edges=EDGES, direction="given").sources) == 6


def test_masks_and_categories_in_a_table():
    masks = {f"{name}_mask": np.isin(np.arange(8), nodes) for name, nodes in SPLITS.items()}
    nodes = NODES.drop(columns="split").assign(**masks)
    assert is_the_graph(nodes, edges=EDGES)
    graph = truing.load(nodes.assign(colour=["red", "tan"] * 4, remark=NAMES), edges=EDGES)
    assert graph.features[:2, 2:].tolist() == [[1, 0], [0, 1]]
    assert any("Left remark out" in note for note in graph.notes)


def test_an_ogb_folder_as_text_or_binary():
    save_ogb()
    assert is_the_graph("ogb")
    assert is_the_graph("ogb/raw")
    save_ogb("random")
    with pytest.raises(InputError, match="Choose from: random, time"):
        truing.load("ogb")
    Path("ogb/raw/edge.csv.gz").write_bytes(Path("ogb/raw/edge.csv.gz").read_bytes()[:-12])
    with pytest.raises(InputError, match=r"Cannot read ogb/raw/edge\.csv\.gz"):
        truing.load("ogb", split="time")
    np.savez("ogb/raw/data.npz", node_feat=X, edge_index=PAIRS.T)
    np.savez("ogb/raw/node-label.npz", node_label=np.where(Y < 0, np.nan, Y)[:, None])
    assert is_the_graph("ogb", split="time")


def test_splits_are_drawn_where_there_are_none_and_the_rest_can_train():
    bare = {"x": np.ones(20), "y": np.arange(20) % 2, "edge_index": PAIRS}
    assert truing.load(bare).describe()["splits"] == {"training": 12, "validation": 4, "test": 4}
    given = bare | {"train_idx": [0, 1], "val_idx": [2], "test_idx": [3]}
    assert [len(truing.load(given, train_on=nodes).training) for nodes in ("split", "rest")] == [2, 18]
    with pytest.raises(InputError, match="call the splits train_idx"):
        truing.load(bare | {"idx_train": [0, 1]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"edge_index": PAIRS.T + 2},
            "an unknown node is in 1 edge, first in edge 6, from 2 to 8. The nodes are 0 to 7",
        ),
        ({"edge_index": PAIRS.T - 1}, "from -1 to 0"),
        ({"edge_index": PAIRS.T / 2}, "from 0 to 0.5"),
        ({"edge_index": np.zeros((2, 0))}, "holds no edges"),
        ({"edge_index": np.zeros((3, 4))}, "two rows"),
        ({"test_idx": [0, 1, 4]}, "the training and test splits overlap, in nodes 0 and 1"),
        ({"test_idx": [4, 8]}, "`test_idx` names the unknown node 8"),
        ({"test_idx": [6]}, "no labelled test nodes"),
        ({"test_idx": np.ones((8, 3), bool)}, "several splits"),
        ({"train_idx": [0, 7]}, "of one class"),
        ({"x": np.where(X == 1, np.nan, X)}, "`x`: a feature is missing or infinite at node 2"),
        ({"x": NAMES}, "Give it numbers"),
        ({"y": Y[:5]}, "the graph has 8 nodes"),
        ({"y": Y / 2}, "0.5, at node 1, is no class"),
    ],
)
def test_faults_in_arrays_are_named_by_place(change, message):
    np.savez("graph.npz", **ARRAYS | change)
    with pytest.raises(InputError, match=f"graph.npz.*{message}"):
        truing.load("graph.npz")


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES, EDGES.replace("c", ""), "row 3 of the data: source names no node"),
        (NODES.replace("h", "a"), EDGES, "the column id repeats a"),
        (NODES.replace("val", "vall"), EDGES, "row 3 of the data: split cannot be 'vall'"),
        (NODES.replace(1.0, np.nan), EDGES, "first in the column width at node c"),
        (NODES.drop(columns="label"), EDGES, "no column for the classes"),
        (NODES.assign(label=NAMES), EDGES, "holds no classes"),
        (NODES[["id", "label"]], EDGES, "has no features"),
        (NODES.drop(columns="split").assign(train=1, test=[1] + [0] * 7), EDGES, "overlap, in node a"),
    ],
)
def test_faults_in_tables_are_named_by_place(nodes, edges, message):
    with pytest.raises(InputError, match=message):
        truing.load(nodes, edges=edges)


def test_a_fault_in_a_pair_of_files_names_both():
    NODES.to_csv("nodes.csv", index=False)
    EDGES.replace("c", "zed").to_csv("edges.csv", index=False)
    with pytest.raises(InputError, match=r"edges\.csv.* 2 edges, first in row 2 of the data\. nodes\.csv has no zed"):
        truing.load("nodes.csv")
    with pytest.raises(InputError, match="--edges does not go with this subject"):
        truing.load("graph.npz", edges="edges.csv")


@pytest.mark.parametrize("option", ["label", "split", "edges"])
def test_an_option_for_another_format_is_refused(option):
    with pytest.raises(InputError, match=f"--{option}"):
        truing.load(ARRAYS, **{option: "name"})
