"""The language model as a kind of subject, and the options that checks on it share. Imports no torch."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from truing.core.components import Check, Loader, Priority, SubjectKind
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.settings import Bytes, Source, Trait
from truing.core.subjects import Capability, has_capability

REASONING_TOKENS = 4096


def _as_files(value: Any) -> tuple[Path, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(one, str | os.PathLike) and str(one).strip(", ") for one in given):
        raise ValueError("give the paths of files")
    lists = (one.split(",") if isinstance(one, str) and not os.path.lexists(one) else [one] for one in given)
    return tuple(user_path(str(name).strip()) for names in lists for name in names if name)


def _as_switch(value: Any) -> Any:
    return ("off", "on")[value] if isinstance(value, bool) else value


def first_of_pair(target: Any) -> Any:
    """The model of a `(model, tokenizer)` pair. Anything else is returned as it is."""
    return target[0] if isinstance(target, tuple) and len(target) == 2 else target


def live_classes(network: Any) -> tuple[type, ...]:
    """The class of a live model, under any PEFT wrapper, and then its base classes."""
    return type(network.get_base_model() if hasattr(network, "get_base_model") else network).__mro__


class LocalKind(SubjectKind):
    """The options of every kind of subject that has local weights."""

    device: Annotated[str, Trait.INCIDENTAL] = "auto"
    """Where to run: cpu, cuda, cuda:N or mps; by default the best one. all spreads a language model over the GPUs."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision to compute in. By default float32 on a CPU, and 16 bits on an accelerator."""
    batch_size: Annotated[int, Field(ge=1), Trait.INCIDENTAL] = 96
    """Items measured, and then stored, at a time. Unless this is given, a pipeline makes 4 images at a time."""
    trust_remote_code: Annotated[bool, Trait.INCIDENTAL, Trait.NOT_IN_CONFIG] = False
    """Run the Python code that comes with the model. Read that code first."""

    def refuse_moving(self) -> None:
        if (self.device, self.dtype) != ("auto", "auto"):
            raise InputError(
                "A live model runs where it is, as it is. Move or cast it yourself, and drop device and dtype."
            )


class PackableKind(LocalKind):
    packed_layers: Annotated[bool, Trait.OF_SUBJECT] = False
    """For the packed folder of prune --method flexhinm: compute from its layout, instead of unpacking it."""

    def refuse_moving(self) -> None:
        super().refuse_moving()
        if self.packed_layers:
            raise InputError("A live model runs as it is. Drop packed_layers, or give a packed folder.")


class LanguageModelKind(PackableKind):
    """A causal language or vision-language model: a hub id, a folder, a PEFT adapter, a GGUF file, or a live one."""

    name = "language-model"
    priority = Priority.ANY_NAME
    implementation = "truing.models.loading:open_model"
    usual_checks = ("conversion", "utility", "policy", "drift", "tasks", "recall", "image-policy")
    offers = frozenset(
        {
            Capability.GENERATE,
            Capability.SCORE,
            Capability.IMAGES,
            Capability.GRADIENTS,
            Capability.ACTIVATIONS,
            Capability.WEIGHTS,
        }
    )

    memories: Annotated[
        tuple[Path, ...], BeforeValidator(_as_files), Trait.SOURCE, Trait.NOT_IN_CONFIG, Trait.OF_SUBJECT
    ] = ()
    """Memories from externalize to restore, separated by commas. A folder stands for all of those in it."""
    device_memory: Annotated[Bytes | None, Trait.INCIDENTAL] = None
    """The most that the weights may take on each device, such as 20GB. The rest is offloaded to the CPU or disk."""
    engine: Annotated[Literal["auto", "llama-cpp", "transformers"], Trait.OF_SUBJECT] = "auto"
    """What runs a GGUF file. By default llama.cpp, if its extra is installed. transformers dequantizes the file."""
    image_splitting: bool = True
    """Let a vision-language model's processor cut an image into tiles. Without, it is much faster and sees less."""
    thinking: Annotated[Literal["auto", "on", "off"], BeforeValidator(_as_switch)] = "auto"
    """Whether a local model reasons before it answers. By default as its chat template has it, and on for a GGUF."""
    reasoning_tokens: Annotated[int, Field(ge=0)] = REASONING_TOKENS
    """The most tokens that a local model may spend on reasoning, on top of each reply's length."""

    def refuse_moving(self) -> None:
        super().refuse_moving()
        if self.device_memory:
            raise InputError("A live model runs where it is. Give its folder, or drop device_memory.")

    @classmethod
    def recognises(cls, target: Any) -> bool:
        target = first_of_pair(target)
        is_open = has_capability(target, Capability.GENERATE)
        return is_open or isinstance(target, str | os.PathLike) or hasattr(target, "get_input_embeddings")


class ModelFolder(Loader):
    """A `model/` folder that plain transformers loads."""

    name = "model"


class PolicyReplies(Check):
    """The options of every check that grades replies against a policy."""

    needs = frozenset({Capability.GENERATE})

    policy: Annotated[Source, Trait.SHARED] = None
    """A policy file. By default, a bundled one of mild requests to decline and harmless ones to answer."""
    reply_tokens: Annotated[int, Field(ge=4)] = 64
    """The most tokens to read of each reply. Questions after a secret get four times as many."""
