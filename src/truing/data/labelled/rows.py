"""Reading labelled rows for classifiers: finding each record's input and label."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import suggest
from truing.core.fingerprints import item_id
from truing.data.arrays import as_array
from truing.data.cells import column_key
from truing.data.files import CSV_SUFFIXES
from truing.data.images import IMAGE_SUFFIXES, UNREAD_SUFFIXES, Image, image_from_cell, is_pillow
from truing.data.labelled.sources import labelled_records, typed_records
from truing.data.records import Record

Input = str | tuple[str, str] | Image | np.ndarray
"""A text, a pair of texts such as a premise and a hypothesis, an image, or an array."""

_LABELS = ("label", "labels", "class", "target", "targets", "category", "y")
_PAIRS = (("text", "text_pair"), ("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"))
_IMAGES = ("image", "images", "img", "image_path", "file_name", "filename", "file", "path")
_TEXTS = ("text", "texts", "sentence", "content")
_OTHERS = ("inputs", "input", "features", "pixel_values", "x", "data")
_SAMPLE_ROWS = 100
_NUMBER = re.compile(r"\s*[-+\u2212]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*%?\s*")


@dataclass(frozen=True)
class Labelled:
    key: str
    """A hash of the input alone."""
    label: str
    input: Input = field(compare=False, repr=False)
    record: Record = field(compare=False, repr=False)
    """The whole row, with its label as text under `label`."""

    @cached_property
    def id(self) -> str:
        return item_id(self.key, self.label)

    @property
    def text(self) -> str:
        """The key by which held-out splits tell rows apart."""
        return self.key


def read_labelled(source: Any, label: str | None = None, inputs: Sequence[str] = ()) -> list[Labelled]:
    """`label` and `inputs` name the columns, where they have none of the usual names."""
    named = [column_key(name) for name in (*inputs, *filter(None, [label]))]
    records = labelled_records(source, known_columns(label, inputs))
    # Arrays and folders have no columns to choose from, and may stand in one run beside a file that has.
    has_columns = "inputs" not in records[0].cells and not isinstance(records[0].cells.get("image"), Path)
    for name in named if has_columns else ():
        if name not in records[0].cells:
            raise records[0].error(f"there is no column {name!r}. {suggest(name, records[0].cells)}")
    wanted = (*named[len(inputs) :], *_LABELS)
    target = next((name for name in wanted if name in records[0].cells), None)
    if target is None:
        raise records[0].error(f"found no label among {', '.join(records[0].cells)}. Name its column with --label.")
    columns = (named[: len(inputs)] if has_columns else []) or _input_columns(records, target)
    are_numbers = all(_holds_numbers(records, name) for name in columns)
    if are_numbers and isinstance(source, Path) and source.suffix.lower() in CSV_SUFFIXES:
        records = typed_records(source)
    folder = (source if source.is_dir() else source.parent) if isinstance(source, Path) else Path()
    rows = []
    for record in records:
        given = _numbers(record, columns) if are_numbers else _input(record, columns, folder)
        name = _label(record, target)
        cells = {key: _plain(cell) for key, cell in record.cells.items()} | {"label": name, target: name}
        rows.append(Labelled(_key(given), name, given, Record(record.place, cells)))
    return rows


def known_columns(label: str | None, inputs: Sequence[str]) -> tuple[str, ...]:
    """The names by which a table's header is found."""
    return (*map(column_key, (*inputs, *filter(None, [label]))), *_LABELS, "text", "image")


def _input_columns(records: Sequence[Record], label: str) -> list[str]:
    cells = records[0].cells
    if pair := next((pair for pair in _PAIRS if set(pair) <= set(cells)), None):
        return list(pair)
    for name in (*_IMAGES, *_TEXTS, *_OTHERS):
        is_other_file = name in _IMAGES[2:] and isinstance(cells.get(name), str) and not _names_image(cells[name])
        if name in cells and not is_other_file and (name in _TEXTS or not _holds_numbers(records, name)):
            return [name]
    # A column without a name is the index that pandas saved.
    if numbers := [name for name in cells if name not in (label, "") and _holds_numbers(records, name)]:
        return numbers
    raise records[0].error(f"found no text, image or numbers among {', '.join(cells)}. Name the column with --inputs.")


def _holds_numbers(records: Sequence[Record], name: str) -> bool:
    """Whether most of a column's first cells are numbers. One bad cell then gives an error, and drops no column."""
    cells = [record.cells.get(name) for record in records[:_SAMPLE_ROWS]]
    filled = [cell for cell in cells if cell is not None and not (isinstance(cell, str) and not cell.strip())]
    numbers = sum(bool(_NUMBER.fullmatch(c)) if isinstance(c, str) else np.isscalar(c) for c in filled)
    return name not in _TEXTS and numbers > len(filled) / 2


def _numbers(record: Record, columns: Sequence[str]) -> np.ndarray:
    values = []
    for name in columns:
        try:
            values.append(float(record.cells[name]))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise record.error(f"{name} is empty or no number. Fill it in, or choose others with --inputs.") from None
    return _checked(np.array(values), record)


def _input(record: Record, columns: Sequence[str], folder: Path) -> Input:
    values = [as_array(record.cells.get(name)) for name in columns]
    for name, value in zip(columns, values, strict=True):
        if value is None or (isinstance(value, str) and not value.strip()):
            raise record.error(f"{name} is empty. Fill it in, or remove the row.")
    value = values[0] if len(values) == 1 else tuple(values)
    if isinstance(value, Mapping):  # The hub's data sets store an image as its bytes and its path.
        value = value.get("bytes") or value.get("path") or value
    names_image = isinstance(value, str) and columns[0] not in _TEXTS and _names_image(value)
    if names_image or isinstance(value, Path | bytes) or is_pillow(value):
        return image_from_cell(value, record.place, folder)
    if isinstance(value, str) or np.isscalar(value):
        return record.as_text(str(value), "the input").strip()
    if isinstance(value, tuple | list) and len(value) == 2 and any(isinstance(part, str) for part in value):
        return record.as_text(value[0], "the input").strip(), record.as_text(value[1], "the input").strip()
    try:
        return _checked(np.asarray(value.tolist() if getattr(value, "dtype", None) == np.object_ else value), record)
    except ValueError as error:
        raise record.error("the input must be a text, two texts, an image, or an array of finite numbers.") from error


def _checked(array: np.ndarray, record: Record) -> np.ndarray:
    if array.dtype.kind not in "biuf" or not array.size or not _fits_float32(array):
        raise record.error("the input holds a value that is no finite number. Fill it in, or remove the row.")
    return array


def _fits_float32(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or float(np.abs(array).max()) <= float(np.finfo(np.float32).max)


def _names_image(text: str) -> bool:
    return text.strip().lower().endswith(IMAGE_SUFFIXES + UNREAD_SUFFIXES) and "\n" not in text.strip()


def _label(record: Record, column: str) -> str:
    value = as_array(record.cells.get(column))
    if isinstance(value, np.ndarray | list | np.generic):
        flat = np.ravel(value).tolist()
        is_one_hot = len(flat) > 1 and flat.count(1) == 1 and flat.count(0) == len(flat) - 1
        if len(flat) != 1 and not is_one_hot:
            raise record.error("a row has one label, and this has several or none. Give one.")
        value = flat.index(1) if is_one_hot else flat[0]
    if value is None or value != value or not str(value).strip():
        raise record.error(f"{column} is empty. Fill it in, or remove the row.")
    text = record.as_text(int(value) if isinstance(value, bool) else value, "the label").strip()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def _plain(cell: Any) -> Any:
    return cell.item() if getattr(cell, "ndim", None) == 0 else cell


def _key(given: Input) -> str:
    if isinstance(given, np.ndarray):  # The same numbers are the same input, in whatever type they were stored.
        return item_id(given.shape, hashlib.sha256(given.astype(np.float32).tobytes()).hexdigest())
    return item_id(given)
