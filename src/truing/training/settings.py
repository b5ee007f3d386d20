"""Settings of the training loop, and of fine-tuning as a shipping step. Imports no torch."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from truing.core.components import Step
from truing.core.extras import require
from truing.core.settings import Settings, Source
from truing.core.subjects import Capability

LORA = ("lora", "qlora")
RATE_TIMES_WIDTH = 0.064  # One Adam step moves a layer's output in proportion to its number of inputs.


def _as_weights(value: str) -> str:
    if not re.fullmatch(r"all|q?lora|down|last-[1-9]\d*", value):
        raise ValueError("give lora, qlora, all, down for the MLPs' outputs, or last-N for the last N blocks")
    if value == "qlora":
        require("bitsandbytes", "LoRA on a 4-bit base")
    return value


TrainedWeights = Annotated[str, AfterValidator(_as_weights)]


def default_learning_rate(weights: str) -> float:
    """The learning rate of fine-tuning, where the user gives none."""
    return 2e-4 if weights in LORA else 2e-5


class TrainingConfig(Settings):
    steps: Annotated[int, Field(ge=1)]
    learning_rate: Annotated[float, Field(gt=0)]
    batch_size: Annotated[int, Field(ge=1)] = 8
    weights: TrainedWeights = "all"
    lora_rank: Annotated[int, Field(ge=1)] = 16
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    optimizer: Literal["adamw", "sgd"] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    seed: int = 0

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * min(1.0, (step + 1) / (self.warmup_steps + 1))


class GrpoConfig(TrainingConfig):
    kl_weight: Annotated[float, Field(ge=0)] = 0.05
    count_padding: bool = False
    patience: Annotated[int, Field(ge=1)] | None = None
    """The step at which to give up if no reward has varied yet. By default, the last."""


class Finetuning(Settings):
    finetune_steps: Annotated[int, Field(ge=1)] = 20
    """Optimiser steps of fine-tuning, with 8 rows each."""
    finetune_weights: TrainedWeights = "lora"
    """What fine-tuning trains: lora, qlora for LoRA on a 4-bit base, all, or last-N for the last N blocks."""
    finetune_rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate of fine-tuning. By default 2e-4 with LoRA, and otherwise 2e-5."""


class Finetune(Step, Finetuning):
    """Fine-tunes the model briefly, as someone who downloads it might."""

    name = "finetune"
    revision = 2
    implementation = "truing.training.finetune:FinetuneStep"
    needs = frozenset({Capability.WEIGHTS, Capability.GRADIENTS})
    needs_one_of = frozenset({Capability.SCORE, Capability.UNMASK})

    finetune_data: Source = None
    """Rows to fine-tune on: plain text or any fine-tuning format. By default, a bundled sample."""
