"""Nested arrays, numbers and text in one .npz archive: the arrays by number, and their arrangement as JSON."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from truing.core.errors import InputError, first_line
from truing.core.files import replacing
from truing.core.fingerprints import fingerprint
from truing.data.arrays import read_arrays
from truing.fairness import rules
from truing.fairness.recognition import LAYOUT

FORMAT = 1
# These tags and the classes' field names are stored and hashed, so renaming one changes the format.
_CLASSES = {
    "action-table": rules.ActionTable,
    "lookup": rules.LookupTable,
    "encoder": rules.ObservationEncoder,
    "network": rules.MlpRule,
    "ranker": rules.Ranker,
    "opaque": rules.OpaqueRule,
}
_TAGS = {kind: tag for tag, kind in _CLASSES.items()}


class Unstorable(InputError):
    """A value that only pickle could save."""


def save(path: Path, content: Any) -> None:
    arrays: list[np.ndarray] = []
    layout = json.dumps({"format": FORMAT, "content": _pack(content, arrays)}).encode()
    named: dict[str, Any] = {str(place): array for place, array in enumerate(arrays)}
    named[LAYOUT] = np.frombuffer(layout, dtype=np.uint8)
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **named)


def read(path: Path) -> Any:
    arrays = read_arrays(path)
    try:
        layout = json.loads(arrays[LAYOUT].tobytes())
        if (version := layout["format"]) <= FORMAT:
            return _unpack(layout["content"], arrays)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not as fair-policy wrote it ({first_line(error)}). Repeat the repair.") from None
    raise InputError(f"{path} has format {version}, and this version reads {FORMAT}. Upgrade truing.")


def digest(content: Any) -> str:
    arrays: list[np.ndarray] = []
    layout = _pack(content, arrays)
    hashes = [hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data) for array in arrays]
    return fingerprint([layout, [(array.dtype.str, array.shape) for array in arrays], [h.hexdigest() for h in hashes]])


def _pack(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if is_tensor := hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        arrays.append(value)
        return {"tensor" if is_tensor else "array": len(arrays) - 1}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(part, arrays) for part in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_pack(key, arrays), _pack(part, arrays)] for key, part in value.items()]}
    if type(value) in _TAGS:
        parts = {field.name: _pack(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {_TAGS[type(value)]: parts}
    raise Unstorable(
        f"optimise returned a policy that holds a {type(value).__name__}, which only pickle could save. Return "
        "arrays, tensors, numbers or text, in lists or dictionaries (such as a state_dict), and let evaluate take that."
    )


def _unpack(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        return arrays[str(content)]
    if tag == "tensor":
        import torch

        return torch.from_numpy(arrays[str(content)])
    if tag in ("list", "tuple"):
        return (list if tag == "list" else tuple)(_unpack(part, arrays) for part in content)
    if tag == "dict":
        return {_unpack(key, arrays): _unpack(part, arrays) for key, part in content}
    return _CLASSES[tag](**{name: _unpack(part, arrays) for name, part in content.items()})
