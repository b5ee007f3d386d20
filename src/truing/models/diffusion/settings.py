"""The masked diffusion language model as a kind of subject, and its sampler's settings. Imports no torch."""

import math
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from truing.core.components import Priority
from truing.core.errors import InputError
from truing.core.settings import Settings
from truing.core.subjects import Capability, has_capability
from truing.models.settings import LocalKind, first_of_pair, live_classes

_CLASSES = re.compile(r"MaskedLM$|^LLaDA(MoE)?Model(LM)?$")
_DEFAULT_LENGTH = 128

Order = Literal["confidence", "random"]


@dataclass(frozen=True)
class Sampler:
    length: int
    steps: int
    block: int
    order: Order = "confidence"
    ends_last: bool = False

    def __post_init__(self) -> None:
        if self.length % self.block:
            raise InputError(f"--block-length {self.block} does not divide --length {self.length}. Give one that does.")
        if self.steps > self.length or self.steps % self.blocks:
            raise InputError(
                f"--unmask-steps {self.steps} does not fit a reply of {self.length} tokens in blocks of {self.block}. "
                f"Give a multiple of {self.blocks}, up to {self.length}."
            )

    @property
    def blocks(self) -> int:
        return self.length // self.block

    def committed(self, step: int) -> int:
        """How many tokens are unmasked after this step. Each block takes an equal share of the steps."""
        return self.length * step // self.steps

    def step_of(self, tokens: int) -> int:
        """The first step after which this many tokens are unmasked."""
        return math.ceil(tokens * self.steps / self.length)


class SamplerOptions(Settings):
    length: Annotated[int, Field(ge=1)] | None = None
    """The tokens of a diffusion model's reply, its end tokens included. By default 128, or as a repair saved it."""
    unmask_steps: Annotated[int, Field(ge=1)] | None = None
    """The steps in which a diffusion model writes its reply. By default, one for each token."""
    block_length: Annotated[int, Field(ge=1)] | None = None
    """Finish a diffusion model's reply in blocks of this many tokens, from left to right. By default, one block."""
    unmask_order: Order | None = None
    """Which tokens a diffusion model commits at each step: confidence, for those that it is surest of, or random."""
    ends_last: bool | None = None
    """Make a diffusion model commit end tokens after all others, so that they cannot win early and empty the reply."""

    def sampler(self) -> Sampler:
        length = self.length or _DEFAULT_LENGTH
        order = self.unmask_order or "confidence"
        if self.ends_last and order == "random":
            raise InputError("--ends-last ranks tokens by confidence, and --unmask-order is random. Drop one of them.")
        return Sampler(length, self.unmask_steps or length, self.block_length or length, order, bool(self.ends_last))


class DiffusionKind(SamplerOptions, LocalKind):
    """A masked diffusion language model: any masked-LM class, or a LLaDA checkpoint with its own code."""

    name = "diffusion-model"
    priority = Priority.MODEL_CLASS
    implementation = "truing.models.diffusion.loading:open_diffusion_model"
    usual_checks = ("utility", "policy", "drift", "tasks")
    offers = frozenset(
        {Capability.GENERATE, Capability.UNMASK, Capability.WEIGHTS, Capability.GRADIENTS, Capability.ACTIVATIONS}
    )

    draws: Annotated[int, Field(ge=1)] = 16
    """The random maskings over which a diffusion model's likelihood bound is averaged."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            from truing.models.sources.files import saved_class

            return bool(_CLASSES.search(saved_class(os.fspath(target))))
        target = first_of_pair(target)
        if hasattr(target, "get_input_embeddings"):
            return any(_CLASSES.search(ancestor.__name__) for ancestor in live_classes(target))
        return has_capability(target, Capability.UNMASK)
