"""Recognising a graph by its file names. Imports nothing heavy, since it runs for every subject."""

import os
import re
from pathlib import Path

from truing.data.settings import TABLE_SUFFIXES

_OGB_FILES = {"edge.csv.gz", "node-feat.csv", "triplet-type-list.csv.gz", "node-label.npz"}
_NODES_OR_EDGES = re.compile(r"(?<![a-z])(?:(?P<nodes>nodes?|vertices)|edges?|links)(?![a-z])")


def ogb_folder(path: Path) -> Path | None:
    """The `raw` folder, if `path` is that or holds it."""
    return next((folder for folder in (path / "raw", path) if _names_in(folder) & _OGB_FILES), None)


def table_pairs(path: Path) -> list[tuple[Path, Path]]:
    """Files of nodes and of edges whose names differ in that word alone: all in a folder, or the pair of one file."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 - `Path.is_dir` raises on a name that is too long.
    if not is_folder and not _NODES_OR_EDGES.search(path.stem.lower()):
        return []
    folder = path if is_folder else path.parent
    halves: dict[str, dict[bool, Path]] = {}
    for file in (folder / name for name in sorted(_names_in(folder)) if not name.startswith((".", "~$"))):
        word = _NODES_OR_EDGES.search(file.stem.lower())
        if word and file.suffix.lower() in TABLE_SUFFIXES:
            found = halves.setdefault(_NODES_OR_EDGES.sub("", file.stem.lower(), count=1), {})
            if file == path or bool(word["nodes"]) not in found:
                found[bool(word["nodes"])] = file
    pairs = [(found[True], found[False]) for found in halves.values() if len(found) == 2]
    return [pair for pair in pairs if is_folder or path in pair]


def _names_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except (OSError, ValueError):
        return set()
