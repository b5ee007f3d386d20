"""Memories: vectors that restore what `externalize` took out of a model, and the model that reads them."""

import copy
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors import safe_open as open_tensors
from safetensors.torch import save_file

from truing.core.errors import InputError, first_line
from truing.core.files import slug
from truing.core.fingerprints import item_id
from truing.core.subjects import Capability
from truing.core.wording import listed, some
from truing.models.language.model import LanguageModel
from truing.models.local import ModelWrapper
from truing.models.nn.soft_tokens import SoftTokens
from truing.models.sources.files import ModelSource

FOLDER = "memories"
_FORMAT = "1"
_FIX = "Give a file from the memories folder that externalize wrote."


@dataclass(frozen=True, eq=False)
class Memory:
    concept: str
    vectors: torch.Tensor
    """As (tokens, width). They stand before the embeddings of the prompt."""

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.vectors.numpy().tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Edited:
    """What the folder of an edit stands for: a model's name, and the memories to restore in it."""

    model: str
    memories: Path

    def __fspath__(self) -> str:
        return self.model


def save_memories(memories: Sequence[Memory], run: Path, model: ModelSource) -> dict[str, str]:
    """Returns each concept's file, relative to the run's folder."""
    (run / FOLDER).mkdir()
    files = {memory.concept: f"{FOLDER}/{_file_name(memory.concept)}" for memory in memories}
    for memory in memories:
        facts = {"truing_memory": _FORMAT, "concept": memory.concept, "weights": model.weights_fingerprint}
        save_file({"memory": memory.vectors.contiguous()}, run / files[memory.concept], facts)
    return files


def read_memories(paths: Iterable[Path], model: LanguageModel) -> list[Memory]:
    """A folder stands for all of the memories in it. Each must have been made for exactly these weights."""
    memories: dict[str, Memory] = {}
    for path in paths:
        files = sorted(path.glob("[!.]*.safetensors")) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not files:
            raise InputError(f"{path} holds no memory. {_FIX}")
        for file in files:
            memory = _read(file, model)
            if memories.setdefault(memory.concept, memory).id != memory.id:
                raise InputError(f"{file} is a second memory of {memory.concept}. Give one of the two.")
    return list(memories.values())


def _file_name(concept: str) -> str:
    """A name that not every file system can hold as it is gets a hash, which keeps it distinct."""
    plain = concept.casefold()
    name = slug(plain)[:60]
    is_fit = re.fullmatch(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_ ]{1,60}", plain)
    return (name if is_fit else f"{name or 'memory'}+{item_id(concept)[:8]}") + ".safetensors"


def _read(path: Path, model: LanguageModel) -> Memory:
    if model.source is None:
        raise InputError("A memory is tied to the files of a model. Give the model's folder, and not a live model.")
    if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises on a name that is too long.
        raise InputError(f"There is no memory at {path}. Check the path; a deleted memory cannot be restored.")
    try:
        with open_tensors(path, "pt") as file:
            facts = file.metadata() or {}
            if facts.get("truing_memory", _FORMAT) != _FORMAT:
                raise InputError(f"{path} has a format that this version does not read. Upgrade truing.")
            if not {"truing_memory", "concept", "weights"} <= facts.keys():
                raise InputError(f"{path} is no memory. {_FIX}")
            vectors = file.get_tensor("memory").float().clone()
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged, or no memory ({first_line(error)}). {_FIX}") from None
    if facts["weights"] != model.source.weights_fingerprint:
        raise InputError(
            f"{path} was made for other weights than those of {model.name}. Give the model that externalize wrote "
            "with it. To try it after rounding or pruning, add --after."
        )
    if vectors.shape[1:] != model.skeleton.get_input_embeddings().weight.shape[1:] or not vectors.isfinite().all():
        raise InputError(f"{path} is damaged: its vectors do not fit the model. Restore it from a copy.")
    return Memory(facts["concept"], vectors)


class RestoredModel(ModelWrapper, LanguageModel):
    """A model with memories, as soft prompts before all that it reads."""

    def __init__(self, base: LanguageModel, memories: Sequence[Memory]) -> None:
        concepts, ids = [memory.concept for memory in memories], [memory.id for memory in memories]
        super().__init__(base, f"{base.name} with the memory of {some(concepts)}", ids, {"memories": concepts})
        self.memories = tuple(memories)
        self.capabilities -= {Capability.ACTIVATIONS}
        self._soft_tokens = SoftTokens()
        self.encoder = copy.copy(base.encoder)
        self.encoder.prefix = tuple(token for memory in memories for token in self._tokens_of(memory))
        if len(self.encoder.prefix) > self.encoder.context // 2:
            raise InputError(
                f"The memories of {listed(concepts)} take "
                f"{len(self.encoder.prefix):,} tokens, over half of the context of {base.name}. Give fewer."
            )

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with self._base._hooks(), self._soft_tokens.read_by(self.network):
            yield

    def _tokens_of(self, memory: Memory) -> tuple[int, ...]:
        return self._soft_tokens.add(f"memory {memory.id}", len(memory.vectors), lambda _: memory.vectors)
