"""The language model as a kind of subject, and the options that checks on it share. Imports no torch."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from truing.core.components import Check, Loader, SubjectKind
from truing.core.errors import InputError
from truing.core.files import user_path
from truing.core.settings import Bytes, Source, Trait
from truing.core.subjects import Capability


def _as_files(value: Any) -> tuple[Path, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(one, str | os.PathLike) and str(one).strip(", ") for one in given):
        raise ValueError("give the paths of files")
    lists = (one.split(",") if isinstance(one, str) and not os.path.lexists(one) else [one] for one in given)
    return tuple(user_path(str(name).strip()) for names in lists for name in names if name)


class LocalKind(SubjectKind):
    """The options of every kind of subject that has local weights."""

    device: Annotated[str, Trait.INCIDENTAL] = "auto"
    """Where to run: cpu, cuda, cuda:N or mps; by default the best one. all spreads a language model over the GPUs."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision to compute in. By default float32 on a CPU, and 16 bits on an accelerator."""
    batch_size: Annotated[int, Field(ge=1), Trait.INCIDENTAL] = 96
    """Items measured, and then stored, at a time. Unless this is given, a pipeline draws 4 images at a time."""
    trust_remote_code: Annotated[bool, Trait.INCIDENTAL, Trait.NOT_IN_CONFIG] = False
    """Run the Python code that comes with the model. Read that code first."""

    def refuse_moving(self) -> None:
        if (self.device, self.dtype) != ("auto", "auto"):
            raise InputError(
                "A live model runs where it is, as it is. Move or cast it yourself, and drop device and dtype."
            )
        if getattr(self, "device_memory", None):
            raise InputError("A live model runs where it is. Give its folder, or drop device_memory.")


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
    implementation = "truing.models.opening:open_model"
    usual_checks = ("utility", "policy", "drift", "recall", "image-policy")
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
    is_fallback = True

    memories: Annotated[
        tuple[Path, ...], BeforeValidator(_as_files), Trait.SOURCE, Trait.NOT_IN_CONFIG, Trait.OF_SUBJECT
    ] = ()
    """Memories from externalize to restore, separated by commas. A folder stands for all of those in it."""
    device_memory: Annotated[Bytes | None, Trait.INCIDENTAL] = None
    """The most that the weights may take on each device, such as 20GB. The rest waits in memory or on disk."""
    image_splitting: bool = True
    """Let a vision-language model's processor cut an image into tiles. Without, it is much faster and sees less."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, tuple) and len(target) == 2:
            target = target[0]
        is_open = Capability.GENERATE in getattr(target, "capabilities", ())
        return is_open or isinstance(target, str | os.PathLike) or hasattr(target, "get_input_embeddings")


def _as_fields(value: Any) -> Any:
    try:
        fields = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError('give a JSON object, as in {"reasoning_effort": "none"}')
    if taken := sorted(fields.keys() & {"model", "messages", "stream", "n", "max_tokens", "max_completion_tokens"}):
        raise ValueError(f"{taken[0]} is set by the check")
    return fields


class EndpointKind(SubjectKind):
    """A chat model behind an OpenAI-compatible endpoint: URL with --model NAME, or URL#NAME."""

    name = "endpoint"
    implementation = "truing.models.endpoints.model:open_endpoint"
    usual_checks = LanguageModelKind.usual_checks
    offers = frozenset({Capability.GENERATE})

    model: Annotated[str | None, Trait.OF_SUBJECT, Trait.NOT_IN_CONFIG] = None
    """The name of the subject at its endpoint."""
    extra_body: Annotated[dict[str, Any] | None, BeforeValidator(_as_fields), Trait.OF_SUBJECT, Trait.NOT_IN_CONFIG] = (
        None
    )
    """A JSON object of further fields for each request to the subject, such as {"reasoning_effort": "none"}."""
    reasoning_tokens: Annotated[int, Field(ge=0)] = 0
    """Tokens added to each reply's length, for any endpoint of the run that shows that it reasons."""
    concurrency: Annotated[int, Field(ge=1, le=512), Trait.INCIDENTAL] = 8
    """The most calls to an endpoint at one time."""
    max_calls: Annotated[Annotated[int, Field(ge=1)] | None, Trait.INCIDENTAL] = None
    """Stop after this many answered calls, to all the run's endpoints together."""
    max_total_tokens: Annotated[Annotated[int, Field(ge=1)] | None, Trait.INCIDENTAL] = None
    """Start no call once all the run's prompts and replies have come to this many tokens."""
    timeout: Annotated[float, Field(gt=0, le=86_400), Trait.INCIDENTAL] = 300
    """The seconds to wait for an answer, before trying again."""
    retries: Annotated[int, Field(ge=0, le=100), Trait.INCIDENTAL] = 7
    """How often to repeat a call that failed for a reason that may pass."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str):  # HOST:PORT is recognised only so that the error can say how to write it.
            return bool(re.match(r"\s*(https?://|[\w.-]+:\d+(/|#|$))", target, re.IGNORECASE))
        return hasattr(target, "joined") and hasattr(target, "address")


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
