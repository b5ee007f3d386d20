"""The interface between methods and models. A classifier's row has one prediction, and a fact one a token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import torch
from torch import nn

from truing.models.backends.transformers.inference.scoring import log_probs_of
from truing.models.nn.gradient_checkpointing import Summary, summarised

Side = Literal["forget", "retain"]
SIDES: tuple[Side, ...] = ("forget", "retain")
NO_RETAIN_ROWS = "forget needs rows that the model must still know. Give --retain, or --data with --where."

_MAX_TOKENS_PER_KEY_TOKEN = 8  # Beyond that an answer is nearly all filler, which no one needs to forget.


@dataclass(frozen=True)
class Recomputed:
    """In place of logits that are too many to hold. Each use is a pass of its own."""

    logits: Callable[[], torch.Tensor]
    summarised: Callable[[Summary], torch.Tensor]


@dataclass(frozen=True)
class Predictions:
    """A batch's predictions, with gradients. Plug-ins read these, so the names in docs/extending.md must stay."""

    outputs: torch.Tensor | Recomputed
    targets: torch.Tensor
    row_indices: torch.Tensor
    """For each prediction, the number of its row in the batch."""
    telling: torch.Tensor
    """Which predictions are of key tokens, and not of filler."""
    original_row_log_probs: torch.Tensor | None = None
    """What `row_log_probs` was before any training. It is stored once, so no second model is needed."""
    is_call: torch.Tensor | None = None
    """Which rows are tool calls."""

    @cached_property
    def logits(self) -> torch.Tensor:
        return self.outputs.logits() if isinstance(self.outputs, Recomputed) else self.outputs

    def summarised(self, summary: Summary) -> torch.Tensor:
        """A number for each prediction, from its logits and its target. It never holds all of a long batch's logits."""
        if isinstance(self.outputs, Recomputed):
            return self.outputs.summarised(summary)
        return summarised(self.outputs, self.targets, summary)

    @cached_property
    def log_probs(self) -> torch.Tensor:
        """The log-probability of each target."""
        return self.summarised(log_probs_of)

    @property
    def loss(self) -> torch.Tensor:
        """The mean cross-entropy."""
        return -self.log_probs.mean()

    @property
    def row_log_probs(self) -> torch.Tensor:
        """The log-probability of each row's whole answer."""
        return self.sum_by_row(self.log_probs)

    @property
    def row_lengths(self) -> torch.Tensor:
        return self.sum_by_row(torch.ones_like(self.log_probs))

    @property
    def key_token_counts(self) -> torch.Tensor:
        return self.sum_by_row(self.telling.to(self.log_probs.dtype))

    @property
    def tokens_per_key_token(self) -> torch.Tensor:
        return (self.row_lengths / self.key_token_counts).clamp(max=_MAX_TOKENS_PER_KEY_TOKEN)

    def sum_by_row(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(int(self.row_indices[-1]) + 1).index_add(0, self.row_indices, values)


@dataclass(frozen=True)
class TrainingDefaults:
    """The training and evaluation defaults for one kind of subject."""

    weights: str
    optimizer: Literal["adamw", "sgd"]
    batch_size: int
    forget_target: float
    """The mean of `known` over the forget rows, at or under which they count as forgotten."""
    retain_target: float
    """The share of the retain rows' `known` to keep."""
    max_steps: int
    worst_row_weight: float = 0.0
    """The best-known forget row, times this, must meet the target too. A mean would hide one that is still recited."""
    steps_to_target: int = 24
    """The learning rate is set to forget in about this many steps, or in three epochs if that is more."""
    eval_batch_size: int = 8
    """The batch size of evaluation during training."""
    evaluates_each_step: bool = False
    """Whether to evaluate all forget rows before each step. It suits a cheap model that must not overshoot."""
    target_decay: float = 0.4
    """The factor by which `auto` lowers the forget target, where a shipping step brings something back."""


class Task(Protocol):
    """Building one reads and validates the rows, and loads no weights."""

    forget: Sequence[Any]
    retain: Sequence[Any]
    tokens_per_row: int
    class_count: int | None
    methods_to_try: Sequence[str]
    """For `auto`, the most promising first."""

    def defaults(self, network: nn.Module) -> TrainingDefaults:
        """`network` has the original weights."""

    def predict(self, network: nn.Module, rows: Sequence[Any]) -> Predictions: ...

    def known(self, predictions: Predictions, side: Side) -> torch.Tensor:
        """How well each row is known, from 0 to 1."""

    def refuse_other_inputs(self, model: Any, option: str) -> None:
        """Raises `InputError` if this other model cannot read the rows as they were prepared."""

    def refuse_unknown(self, network: nn.Module) -> None:
        """Raises `InputError` if the original has nothing to forget."""
