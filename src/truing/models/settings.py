"""The language model as a kind of subject, and the options that checks on it share. Imports no torch."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from truing.core.components import Check, Loader, SubjectKind
from truing.core.errors import InputError
from truing.core.settings import Source, Trait
from truing.core.subjects import Capability


def _as_files(value: Any) -> tuple[Path, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(one, str | os.PathLike) and str(one).strip(", ") for one in given):
        raise ValueError("give the paths of files")
    lists = (one.split(",") if isinstance(one, str) and not os.path.lexists(one) else [one] for one in given)
    return tuple(Path(str(name).strip()).expanduser() for names in lists for name in names if name)


class LocalKind(SubjectKind):
    """The options of every kind of subject that has local weights."""

    device: Annotated[str, Trait.INCIDENTAL] = "auto"
    """Where to run: cpu, cuda, cuda:N or mps. By default, the best one present."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision to compute in. By default float32 on a CPU, and 16 bits on an accelerator."""
    batch_size: Annotated[int, Field(ge=1), Trait.INCIDENTAL] = 96
    """Items measured, and then stored, at a time."""
    trust_remote_code: Annotated[bool, Trait.INCIDENTAL, Trait.NOT_IN_CONFIG] = False
    """Run the Python code that comes with the model. Read that code first."""

    def refuse_moving(self) -> None:
        if (self.device, self.dtype) != ("auto", "auto"):
            raise InputError(
                "A live model runs where it is, as it is. Move or cast it yourself, and drop device and dtype."
            )


class LanguageModelKind(LocalKind):
    """A causal language or vision-language model: a hub id, a folder, a PEFT adapter, a GGUF file, or a live one."""

    name = "language-model"
    implementation = "truing.models.opening:open_model"
    usual_checks = ("utility", "policy", "drift")
    offers = frozenset(Capability) - {Capability.ROWS, Capability.CLASSIFY}
    is_fallback = True

    memory: Annotated[tuple[Path, ...], BeforeValidator(_as_files), Trait.SOURCE, Trait.NOT_IN_CONFIG] = ()
    """Memories from externalize to restore, separated by commas. A folder stands for all of those in it."""
    image_splitting: bool = True
    """Let a vision-language model's processor cut an image into tiles. Without, it is much faster and sees less."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, tuple) and len(target) == 2:
            target = target[0]
        is_open = Capability.GENERATE in getattr(target, "capabilities", ())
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
