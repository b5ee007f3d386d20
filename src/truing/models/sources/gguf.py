"""Reading a GGUF file's metadata and tensors, also where it is split into parts."""

import math
import re
import struct
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from truing import compat
from truing.core.errors import InputError, first_line

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_TOKENS = "tokenizer.ggml.tokens"
_MAKE_AGAIN = "Copy, download or convert it again."


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    shape: tuple[int, ...]
    """In torch's order, with the inputs last."""
    type: int
    offset: int

    @property
    def type_name(self) -> str:
        return gguf.GGMLQuantizationType(self.type).name if self.type in gguf.GGML_QUANT_SIZES else f"type {self.type}"

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        """Zero for a type that is newer than the gguf package."""
        values, size = gguf.GGML_QUANT_SIZES.get(self.type, (1, 0))
        return self.shape[-1] // values * size

    def rows(self, chosen: Any = slice(None)) -> np.ndarray:
        """Those rows, dequantized to float32. Raises `NotImplementedError` for a type that gguf cannot dequantize."""
        if not self.row_bytes:
            raise NotImplementedError(self.type_name)
        stored = np.memmap(self.path, np.uint8, "r", self.offset, (self.row_count, self.row_bytes))
        with np.errstate(all="ignore"):  # A damaged scale is for the caller to find.
            return np.array(gguf.dequantize(np.array(stored[chosen]), gguf.GGMLQuantizationType(self.type)))


class GgufFile:
    """Opening one reads its headers alone, and refuses a file that is cut short or lacks a part."""

    def __init__(self, path: Path) -> None:
        self.parts = parts_of(path)
        self.metadata: dict[str, Any] = {}
        """An array of strings, such as the vocabulary, is given by its length."""
        self.tensors: dict[str, GgufTensor] = {}
        for part in self.parts:
            self._read(part)
        if (stated := self.metadata.get("split.count", 1)) > len(self.parts):
            raise InputError(
                f"{path} is one of {stated} parts of a split GGUF file. Keep the parts in one folder, under the names "
                f"that llama-gguf-split gave them, such as model-00001-of-{stated:05}.gguf."
            )
        self.architecture = str(self.metadata.get("general.architecture"))
        if self.metadata.get("general.type", "model") != "model" or self.architecture == "clip":
            raise InputError(f"{path} holds a projector or an adapter, and no whole model. Give the model's own file.")

    def setting(self, key: str) -> Any:
        """One of the architecture's, such as `rope.freq_base`. None if the file lacks it."""
        return self.metadata.get(f"{self.architecture}.{key}")

    @property
    def chat_templates(self) -> dict[str, str]:
        found = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return {name: self.metadata[key] for name, key in found.items() if self.metadata.get(key)}

    @cached_property
    def vocabulary(self) -> list[str]:
        return compat.read_gguf_header(self.parts[0], [_TOKENS])[0].get(_TOKENS, [])

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def tensor_types(self) -> dict[str, int]:
        """How many matrices have each type. The file's name does not tell: a Q4_K_M may be mostly Q5_0."""
        return dict(Counter(one.type_name for one in self.tensors.values() if len(one.shape) > 1).most_common())

    def _read(self, part: Path) -> None:
        try:
            metadata, entries, end = compat.read_gguf_header(part)
        except (ValueError, struct.error, OverflowError) as error:
            raise InputError(f"{part} is no whole GGUF file ({first_line(error)}). {_MAKE_AGAIN}") from None
        start = end + -end % (metadata.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT)
        own = {name: GgufTensor(part, shape or (1,), kind, start + offset) for name, shape, kind, offset in entries}
        needed = max((one.offset + one.row_count * one.row_bytes for one in own.values()), default=0)
        if (size := part.stat().st_size) < needed:
            raise InputError(f"{part} is no whole GGUF file: it ends at {size:,} of {needed:,} bytes. {_MAKE_AGAIN}")
        self.metadata, self.tensors = metadata | self.metadata, self.tensors | own


def interleaved_rows(size: int, heads: int) -> np.ndarray:
    """The order of Llama's query and key rows: llama.cpp rotates neighbours, transformers a head's halves."""
    return np.arange(size).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def parts_of(path: Path) -> list[Path]:
    """Any part of a split file stands for all of them."""
    if not (match := _PART.search(path.name)) or not int(match[1]):
        return [path]
    names = (f"{path.name[: match.start()]}-{number + 1:05}-of-{match[1]}.gguf" for number in range(int(match[1])))
    parts = [path.with_name(name) for name in names]
    if missing := [part for part in parts if not part.is_file()]:
        raise InputError(f"{path} is a part of a split GGUF file, and {missing[0].name} is missing. Put it beside it.")
    return parts
