"""A node-classification data set of the Open Graph Benchmark, as it unpacks: `raw/` beside `split/`."""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from truing.core import progress
from truing.core.errors import InputError, first_line, suggest
from truing.data.arrays import read_arrays
from truing.data.graphs.graph import SPLITS
from truing.data.graphs.validation import LocatedArray, RawGraph

_SPLIT_FILES = ("train", "valid", "test")


def from_ogb(raw: Path, split: str | None) -> RawGraph:
    if (raw / "triplet-type-list.csv.gz").exists():
        raise InputError(f"{raw} holds several types of node and edge. Give a data set with one, such as ogbn-arxiv.")
    if _file(raw, "graph-label"):
        raise InputError(f"{raw} labels whole graphs. Give a data set that labels nodes, such as ogbn-arxiv.")
    root = raw.parent if raw.parent.name else raw.resolve().parent
    splits = _splits(root / "split", split)
    if (raw / "data.npz").exists():
        features, edges = _binary(raw / "data.npz", "node_feat", "edge_index")
        (labels,) = _binary(raw / "node-label.npz", "node_label")
    else:
        features, labels = _text(raw, "node-feat", np.float32), _text(raw, "node-label", np.float64)
        pairs = _text(raw, "edge", np.int64)
        edges = LocatedArray(pairs.values.T, pairs.place)
    return RawGraph(str(root), features, labels, edges, splits, is_edge_list=True)


def _splits(folder: Path, chosen: str | None) -> dict[str, LocatedArray]:
    names = sorted(path.name for path in folder.glob("*") if _file(path, "train"))
    if chosen and not names:
        raise InputError(f"{folder} holds no splits. Drop --split, to have them drawn.")
    if (chosen and chosen not in names) or (not chosen and len(names) > 1):
        raise InputError(f"Give --split one of the splits in {folder}. {suggest(chosen or '', names)}")
    files = zip(SPLITS, _SPLIT_FILES, strict=True) if names else ()
    return {split: _text(folder / (chosen or names[0]), stem, np.int64) for split, stem in files}


def _file(folder: Path, stem: str) -> Path | None:
    return next((path for path in (folder / f"{stem}.csv.gz", folder / f"{stem}.csv") if path.is_file()), None)


def _text(folder: Path, stem: str, kind: type) -> LocatedArray:
    """Reads a CSV file with plain pandas: a program wrote it, and it may have a hundred million rows."""
    path = _file(folder, stem)
    if path is None:
        raise InputError(f"{folder} has no {stem}.csv.gz. It needs edge, node-feat and node-label, and whole splits.")
    try:
        with progress.task(f"Reading {path.name}", 1, logged=False):
            frame = pd.read_csv(path, header=None, dtype=kind)
    except (ValueError, OSError, EOFError, OverflowError, zlib.error) as error:
        raise InputError(f"Cannot read {path} as rows of numbers: {first_line(error)}. Unpack it again.") from None
    return LocatedArray(frame.to_numpy(), str(path))


def _binary(path: Path, *names: str) -> list[LocatedArray]:
    arrays = read_arrays(path)
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{path} has no array `{missing[0]}`. Give a data set with features and labels on its nodes.")
    return [LocatedArray(arrays[name], f"{path}, array `{name}`") for name in names]
