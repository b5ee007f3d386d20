"""Turning files, folders, arrays and data sets of labelled rows into records."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError
from truing.data.arrays import as_array, read_arrays
from truing.data.files import is_pandas
from truing.data.grid import Dialect, Grid
from truing.data.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES, files_in
from truing.data.records import Record, as_rows, read_records, record_of
from truing.data.settings import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES

_INDEX_FILES = ("metadata.csv", "metadata.jsonl")  # Where the hub's image folders keep their labels.
_UNNAMED = {"arr_0": "inputs", "arr_1": "label"}


def labelled_records(source: Any, known: Collection[str]) -> list[Record]:
    if isinstance(source, Path):
        return _from_path(source, known)
    if is_pandas(source):
        return read_records(source, known)
    if isinstance(source, tuple) and len(source) == 2:
        return _from_columns(dict(zip(("inputs", "label"), source, strict=True)), "the arrays given")
    if isinstance(source, Mapping):
        return _from_columns(source, "the arrays given")
    if hasattr(source, "dataset") and hasattr(source, "collate_fn"):
        raise InputError("A DataLoader gives batches, and truing needs rows. Give its dataset.")
    if hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, str | bytes):
        source = [source[index] for index in range(len(source))]  # A data set need not know where to stop.
    elif not isinstance(source, Iterable):
        raise InputError(f"A {type(source).__name__} holds no labelled rows. Give a path, or (inputs, labels).")
    return read_records([_named(row) for row in source], known)


def typed_records(path: Path) -> list[Record]:
    """Records from the table reader, which parses numbers and dates as people write them."""
    from truing.data.tables.frames import parquet_frame
    from truing.data.tables.loading import read_table

    is_parquet = path.suffix.lower() in PARQUET_SUFFIXES
    frame = parquet_frame(path, Grid(str(path), Dialect())) if is_parquet else read_table(path).frame
    return [record_of(row, f"{path}, row {number}") for number, row in enumerate(as_rows(frame), start=1)]


def _from_path(path: Path, known: Collection[str]) -> list[Record]:
    suffix = path.suffix.lower()
    if path.is_dir():
        index = next((path / name for name in _INDEX_FILES if (path / name).is_file()), None)
        return read_records(index, known) if index else _from_folders(path)
    if suffix == ".npz":
        return _from_columns({_UNNAMED.get(name, name): array for name, array in read_arrays(path).items()}, str(path))
    if suffix in (".pt", ".pth", ".pkl", ".pickle", ".npy"):
        raise InputError(f"{path} is a pickle or a lone array. Save the rows with numpy.savez(inputs=, labels=).")
    return typed_records(path) if suffix in PARQUET_SUFFIXES + WORKBOOK_SUFFIXES else read_records(path, known)


def _from_folders(root: Path) -> list[Record]:
    """The first folder below `root` is the class, and any below that the group. A lone class may be `root` itself."""
    images = (file for file in files_in(root) if file.suffix.lower() in IMAGE_SUFFIXES + UNREAD_SUFFIXES)
    files = {file: file.relative_to(root).parts[:-1] for file in images}
    if not files:
        raise InputError(f"{root} holds no images. Give a folder for each class, with its images inside.")
    if any(files.values()) and (loose := next((file for file, folders in files.items() if not folders), None)):
        raise InputError(f"{loose} lies beside the classes' folders. Move it into its class's folder.")
    own = root.resolve().name
    return [
        Record(
            str(file), {"image": file, "label": (*folders, own)[0], "group": "/".join(folders[1:]), "name": file.name}
        )
        for file, folders in files.items()
    ]


def _from_columns(given: Mapping[Any, Any], name: str) -> list[Record]:
    columns = {key: as_array(part.to_numpy() if is_pandas(part) else part) for key, part in given.items()}
    try:
        lengths = {len(column) for column in columns.values()}
    except TypeError:
        lengths = set()
    if len(lengths) != 1:
        sizes = ", ".join(f"{key}: {getattr(part, 'shape', None) or np.size(part)}" for key, part in columns.items())
        raise InputError(f"In {name}, each array needs one entry for each row ({sizes}). Mend or drop the others.")
    if lengths == {0}:
        raise InputError(f"There are no rows in {name}. Add some.")
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return [record_of(row, f"{name}, item {number}") for number, row in enumerate(rows, start=1)]


def _named(row: Any) -> Any:
    is_pair = isinstance(row, tuple | list) and 2 <= len(row) <= 3
    return dict(zip(("inputs", "label", "group"), row, strict=False)) if is_pair else row
