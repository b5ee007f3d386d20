"""Reading some rows of a checkpoint's tensors, under GGUF's names and in its layout where one side is a GGUF file."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open

from truing.compression.conversion.checkpoints import Checkpoint, GgufCheckpoint, TransformersCheckpoint
from truing.models.sources.files import ModelSource, read_json
from truing.models.sources.gguf import GgufFile, GgufTensor, interleaved_rows

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
Rows = Callable[[np.ndarray], np.ndarray]
_WRAPPERS = re.compile(r"^base_model\.model\.|language_model\.|base_layer\.|modules_to_save\.")
_ARCHITECTURES = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
_FLOAT_ERROR = 0.01  # bfloat16 rounds by up to 0.004.
_MAX_ERROR = 0.9  # Unrelated weights give 1.4, and zeros 1.


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    rows: Rows
    """In float32. A vector is one row. Raises `NotImplementedError` for a type that cannot be read."""
    type: str = "float"
    rounding: float = _FLOAT_ERROR
    """More than the relative error that this type gives any trained matrix."""
    update: Rows | None = None
    """The part of the rows that a LoRA adapter adds."""
    is_known: bool = True
    """False where an adapter changes it in a way that is not computed here."""

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])


Tensors = dict[str, StoredTensor]


def stored_tensors(checkpoint: Checkpoint, other: Checkpoint) -> Tensors:
    """The embeddings and the output head always have GGUF's names. A tied head is left out."""
    if isinstance(checkpoint, GgufCheckpoint):
        return {name: _of_gguf(tensor) for name, tensor in checkpoint.file.tensors.items()}
    assert isinstance(checkpoint, TransformersCheckpoint)
    weights = checkpoint.weights
    if weights.source:
        found = _of_folder(weights.source)
    else:
        state = weights.skeleton.state_dict().items()
        found = {name: _of_torch(one) for name, one in state if one.is_floating_point() and not one.is_meta}
        found = {} if any("lora_" in name for name in found) else found
    found = {_WRAPPERS.sub("", name): tensor for name, tensor in found.items()}
    if isinstance(other, GgufCheckpoint):
        return _in_gguf_layout(found, other.file, checkpoint.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 0)
    ends = {name: names.get_name(name, (".weight",)) for name in found}
    return {ends[name] if ends[name] in (EMBEDDINGS, HEAD) else name: tensor for name, tensor in found.items()}


def _of_gguf(tensor: GgufTensor) -> StoredTensor:
    bits = 8 * tensor.row_bytes / tensor.shape[-1]
    # Each bit halves the error. Q8_0 gives about 0.006, Q4_0 0.09 and Q2_K 0.3, and the bound leaves room for outliers.
    rounding = min(_MAX_ERROR, max(_FLOAT_ERROR, 8 * 2**-bits))
    return StoredTensor(tensor.shape, tensor.rows, tensor.type_name, rounding)


def _of_torch(tensor: torch.Tensor) -> StoredTensor:
    matrix = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    return StoredTensor(tuple(tensor.shape) or (1,), lambda rows: matrix[torch.from_numpy(rows)].float().cpu().numpy())


def _mapped(file: Path) -> dict[str, torch.Tensor]:
    """They are mapped from the file, so only the rows that are used get read. Packed integers are left out."""
    with safe_open(file, "pt") as opened:
        tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 - It is no dictionary.
    return {name: one for name, one in tensors.items() if one.is_floating_point() and one.itemsize > 1 and one.numel()}


def _of_folder(source: ModelSource) -> Tensors:
    files = (source.base or source).weight_files
    found = {name: _of_torch(tensor) for file in files for name, tensor in _mapped(file).items()}
    return _with_adapter(found, source.folder) if source.base else found


def _with_adapter(base: Tensors, folder: Path) -> Tensors:
    config = read_json(folder / "adapter_config.json")
    parts = {_WRAPPERS.sub("", name): one for name, one in _mapped(folder / "adapter_model.safetensors").items()}
    is_plain = not any(config.get(key) for key in ("use_dora", "alpha_pattern", "fan_in_fan_out", "lora_bias"))
    found = {_WRAPPERS.sub("", name): tensor for name, tensor in base.items()}
    found |= {name: _of_torch(tensor) for name, tensor in parts.items() if name in found or name == "lm_head.weight"}
    for name, tensor in found.items():
        module = name.removesuffix("weight")
        own = {key.removeprefix(module): one.float() for key, one in parts.items() if key.startswith(module)}
        if is_plain and {"lora_A.weight", "lora_B.weight"} <= own.keys():
            down, up = own["lora_A.weight"], own["lora_B.weight"]
            scale = config.get("lora_alpha", 8) / len(down) ** (0.5 if config.get("use_rslora") else 1)
            update = partial(_product, (up * scale).numpy(), down.numpy())
            found[name] = replace(tensor, rows=partial(_sum, tensor.rows, update), update=update)
        elif own.keys() - {"weight", "bias"}:
            found[name] = replace(tensor, is_known=False)
    return found


def gguf_names(names: Iterable[str], file: GgufFile, config: Any) -> dict[str, str]:
    """The file's name for each of transformers' that it has one for."""
    if file.architecture not in _ARCHITECTURES:
        return {}
    known = gguf.get_tensor_name_map(_ARCHITECTURES[file.architecture], config.num_hidden_layers)
    spellings = ((name, prefix + _WRAPPERS.sub("", name)) for name in names for prefix in ("model.", ""))
    return {name: target for name, spelt in spellings if (target := known.get_name(spelt, (".weight", ".bias")))}


def _in_gguf_layout(tensors: Mapping[str, StoredTensor], file: GgufFile, config: Any) -> Tensors:
    found = {}
    for name, target in gguf_names(tensors, file, config).items():
        tensor = tensors[name]
        role = target.split(".")[-2]
        if file.architecture == "llama" and role in ("attn_q", "attn_k"):
            heads = config.num_attention_heads if role == "attn_q" else config.num_key_value_heads
            order = interleaved_rows(tensor.shape[0], heads)
            reorder = partial(_reordered, order, len(tensor.shape) == 1)
            update = tensor.update and partial(reorder, tensor.update)
            tensor = replace(tensor, rows=partial(reorder, tensor.rows), update=update)
        if file.architecture.startswith("gemma") and target.endswith("norm.weight"):  # transformers adds it as it runs.
            tensor = replace(tensor, rows=partial(_sum, tensor.rows, lambda _: np.ones(1, np.float32)))
        found[target] = tensor
    return found


def _reordered(order: np.ndarray, is_vector: bool, read: Rows, rows: np.ndarray) -> np.ndarray:
    return read(rows)[:, order] if is_vector else read(order[rows])


def _product(up: np.ndarray, down: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return up[rows] @ down


def _sum(first: Rows, second: Rows, rows: np.ndarray) -> np.ndarray:
    return first(rows) + second(rows)
