"""Content hashes: of files, of parsed inputs, and the ids and seeds that derive from them."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from truing.core.errors import InputError

_OPTIONAL = "optional"


def optional(default: Any) -> Any:
    """A dataclass field that is part of a fingerprint only where it is filled in, so that adding one changes no id."""
    return dataclasses.field(default=default, metadata={_OPTIONAL: True})


def fingerprint(value: Any) -> str:
    """The SHA-256 of JSON-like data. Dataclass fields with `compare=False`, such as line numbers, are left out."""
    text = json.dumps(value, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileWatcher:
    """A model's fingerprint is taken once, and its weights may load several times. All must see the same files."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def refuse_changes(self, files: Iterable[Path]) -> None:
        for file in files:
            status = file.stat()
            stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)  # No program can set the last one back.
            if self._stamps.setdefault(file, stamp) != stamp:
                raise InputError(f"{file} has changed since its model was opened. Open it, or run the command, again.")


def item_id(*content: Any) -> str:
    """An id that depends on an item's content alone, so it survives reordering and other file formats."""
    return fingerprint(content)[:16]


def derive_seed(seed: int, *keys: Any) -> int:
    """A seed for one item or one step, whatever ran before it."""
    return int(fingerprint([seed, *keys])[:15], 16)


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        found = ((field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare)
        return {field.name: part for field, part in found if part or not field.metadata.get(_OPTIONAL)}
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise TypeError(f"cannot fingerprint a {type(value).__name__}")
