"""Graphs as named arrays: an .npz archive, a dict, or PyG's `Data`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from truing.core.errors import InputError, first_line
from truing.core.wording import listed
from truing.data.arrays import as_array
from truing.data.graphs.validation import LocatedArray, RawGraph

SPLIT_WORDS = {
    "training": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_REQUIRED = ("x", "y", "edge_index")


def from_arrays(arrays: Mapping[str, Any], name: str) -> RawGraph:
    if missing := [f"`{key}`" for key in _REQUIRED if arrays.get(key) is None]:
        raise InputError(
            f"{name} has no {listed(missing)}. A graph needs features in `x`, classes in `y`, and `edge_index`."
        )

    def located(key: str) -> LocatedArray:
        place = f"{name}, array `{key}`"
        return LocatedArray(_as_array(arrays[key], place), place)

    features, labels, edges = map(located, _REQUIRED)
    if edges.values.shape[1:] == (2,) and len(edges.values) != 2:
        edges = LocatedArray(edges.values.T, edges.place)
    splits = {}
    for split, words in SPLIT_WORDS.items():
        keys = [f"{word}_{form}" for word in words for form in ("idx", "index", "mask") if f"{word}_{form}" in arrays]
        if keys:
            splits[split] = located(keys[0])
    known = [word for words in SPLIT_WORDS.values() for word in words]
    # Drawing splits of our own would hide that the user's were not understood.
    if not splits and (near := [key for key in map(str, arrays) if set(key.lower().split("_")) & set(known)]):
        raise InputError(f"{name}, array `{near[0]}`: call the splits train_idx, val_idx and test_idx.")
    notes = [f"The array {key} is not used." for key in ("edge_weight", "edge_attr") if key in arrays]
    return RawGraph(name, features, labels, edges, splits, notes=notes)


def from_data(data: Any) -> RawGraph:
    if hasattr(data, "edge_types"):
        raise InputError("This graph has several types of node or edge. Give data.to_homogeneous().")
    return from_arrays(data.to_dict(), "Data")


def _as_array(values: Any, place: str) -> np.ndarray:
    try:
        return values.toarray() if hasattr(values, "toarray") else np.asarray(as_array(values))
    except ValueError as error:
        raise InputError(f"{place} is no array: {first_line(error)}. Give rows of one length.") from None
