"""The packed folder: the pruned matrices in one file, the model's other tensors in a second, and its small files."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from truing.core.errors import InputError, first_line
from truing.models.packed.matrices import PARTS, PackedMatrix
from truing.models.sources.files import PACKED_FILE, REST_FILE

FORMAT = 1
_HEADER = "truing.packed"
_AGAIN = "Copy it again, or repeat the pruning."

Size = Annotated[int, Field(gt=0, lt=2**31)]


class _Layer(BaseModel):
    model_config = ConfigDict(strict=True)

    outputs: Size
    inputs: Size
    tile_rows: Size
    transposed: bool
    sha256: str


class _Header(BaseModel):
    format: int
    layers: Annotated[dict[str, _Layer], Field(min_length=1)]
    rest_sha256: str


@dataclass(frozen=True)
class PackedModel:
    matrices: Mapping[str, PackedMatrix]
    """By the name of their module."""
    transposed: frozenset[str]
    """The modules that hold their weights as (inputs, outputs), as GPT-2's do."""
    rest: Mapping[str, torch.Tensor]

    def state_dict(self) -> dict[str, torch.Tensor]:
        unpacked = ((name, matrix.unpacked()) for name, matrix in self.matrices.items())
        weights = {
            f"{name}.weight".lstrip("."): one.T.contiguous() if name in self.transposed else one
            for name, one in unpacked
        }
        return {**self.rest, **weights}


def write_packed(model: PackedModel, folder: Path, plain: Path) -> None:
    """The configuration and the tokenizer are copied from the `plain` folder of the same model."""
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json"))
    layers = {
        name: _Layer(
            outputs=matrix.outputs,
            inputs=matrix.inputs,
            tile_rows=matrix.tile_rows,
            transposed=name in model.transposed,
            sha256=_checksum(matrix.tensors, matrix.outputs, matrix.inputs, matrix.tile_rows, name in model.transposed),
        )
        for name, matrix in model.matrices.items()
    }
    header = _Header(format=FORMAT, layers=layers, rest_sha256=_checksum(model.rest))
    tensors = {f"{name}.{part}": one for name, matrix in model.matrices.items() for part, one in matrix.tensors.items()}
    # One key, since safetensors writes several in no fixed order.
    save_file(tensors, folder / PACKED_FILE, {_HEADER: header.model_dump_json()})
    save_file(dict(model.rest), folder / REST_FILE)


def read_packed(folder: Path | str) -> PackedModel:
    """Refuses a file in which any layer's pattern is illegal, or any byte of a tensor has changed."""
    path, other = Path(folder) / PACKED_FILE, Path(folder) / REST_FILE
    tensors, rest, header = _tensors(path), _tensors(other), _header(path)
    matrices = {}
    for name, layer in header.layers.items():
        parts = {part: tensors.pop(key) for part in PARTS if (key := f"{name}.{part}") in tensors}
        matrix = matrices[name] = PackedMatrix(layer.inputs, layer.tile_rows, parts)
        fault = matrix.fault()
        if (
            not fault
            and _checksum(parts, layer.outputs, layer.inputs, layer.tile_rows, layer.transposed) != layer.sha256
        ):
            fault = "it does not match its checksum"
        if fault:
            raise InputError(f"{path} is damaged at {name}: {fault}. {_AGAIN}")
    if tensors:
        raise InputError(f"{path} is damaged: its header names no layer for {min(tensors)}. {_AGAIN}")
    if _checksum(rest) != header.rest_sha256:
        raise InputError(f"{other} is damaged, or belongs to another model than {path.name}. {_AGAIN}")
    return PackedModel(matrices, frozenset(name for name, layer in header.layers.items() if layer.transposed), rest)


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise InputError(f"{path} is missing. A packed model is its whole folder, so copy all of that.")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}). {_AGAIN}") from None


def _header(path: Path) -> _Header:
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get(_HEADER)
    if text is None:
        raise InputError(f"{path} has no header {_HEADER}. Give a folder that prune --method flexhinm wrote.")
    try:
        version = json.loads(text)["format"]
        if version == FORMAT:
            return _Header.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise InputError(f"{path} is damaged in its header, at {place}: {fault['msg']}. {_AGAIN}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{path} is damaged: its header is no JSON object with a format. {_AGAIN}") from None
    raise InputError(f"{path} has format {version!r:.20}, and this version reads {FORMAT}. Upgrade truing.")


def _checksum(tensors: Mapping[str, torch.Tensor], *facts: int) -> str:
    digest = hashlib.sha256("".join(f"{fact:d}\n" for fact in facts).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()
