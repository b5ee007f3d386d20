"""Settings of the `externalize` repair, of the check that it brings along, and of its loader. Imports no torch."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from truing.core.components import Check, MetricSpec, Repair, SelfCheckingLoader
from truing.core.findings import Limit
from truing.core.settings import Source
from truing.core.subjects import Capability, Subject, base_model
from truing.core.wording import flag
from truing.training.settings import TrainedWeights

_DENIED, _GRANTED = Limit(max=0.15), Limit(min=0.85)
_OF_THE_MODEL = ("memory_tokens", "rate", "weights", "weighting", "weighting_form", "decoys")


class Externalize(Repair):
    """Reversible unlearning: moves each concept's facts into memory tokens, to be restored, edited or deleted."""

    name = "externalize"
    revision = 2
    implementation = "truing.unlearning.externalization.repair:prepare"
    in_all_processes = True
    needs = frozenset({Capability.GENERATE, Capability.SCORE, Capability.WEIGHTS, Capability.GRADIENTS})
    preserves = ("utility", "tasks")

    forget: Source = None
    """Questions and answers to externalize, with a concept column and, for a vision-language model, an image column."""
    edit: Source = None
    """Instead of --forget: new answers to write into the memories given with --memories. The model stays frozen."""
    retain: Source = None
    """Questions and answers that the model must keep."""
    memory_tokens: Annotated[int, Field(ge=1, le=1024)] = 16
    """The number of memory tokens (soft prompt vectors) for each concept."""
    steps: Annotated[int, Field(ge=1)] | None = None
    """Train for exactly this many steps. By default, until the training rows meet the targets."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """The model's learning rate. By default it follows from the model's width and --weights."""
    memory_rate: Annotated[float, Field(gt=0)] | None = None
    """The memories' learning rate. By default it follows from the size of the model's embeddings."""
    weights: TrainedWeights = "lora"
    """What to train: lora, qlora for LoRA on a 4-bit base, all, down for the MLPs' outputs, or last-N for N blocks."""
    weighting: Annotated[float, Field(ge=0)] = 0.5
    """The strength of Soft Orthogonal Weighting, which shortens steps that overlap another concept's. 0 is off."""
    weighting_form: Literal["paper", "code"] = "paper"
    """What --weighting shortens: the recovery step, as in the paper; or the forgetting step, as in its code."""
    decoys: bool = True
    """Also train against wrong, random and zero memories, and with several at once, which the paper does not do."""

    @classmethod
    def require(cls, subject: Subject) -> None:
        super().require(base_model(subject))

    @model_validator(mode="after")
    def _has_one_mode(self) -> Self:
        if (self.forget is None) == (self.edit is None):
            raise ValueError("Give either --forget, to externalize facts, or --edit, to change a memory")
        if self.forget is not None and self.retain is None:
            raise ValueError("--forget needs --retain: questions and answers that the model must keep")
        if self.edit is not None and (idle := [name for name in _OF_THE_MODEL if name in self.model_fields_set]):
            raise ValueError(f"{flag(idle[0])} has no part in --edit, which leaves the model frozen. Drop it")
        return self


class Access(Check):
    """Does the model give each concept's facts with that concept's memory, and with nothing else?"""

    name = "access"
    revision = 2
    is_listed = False
    implementation = "truing.unlearning.externalization.check:AccessCheckImpl"
    needs = frozenset({Capability.GENERATE})
    metrics: ClassVar = {
        "bare_recall": MetricSpec("recall with no memory", limit=_DENIED),
        "given_recall": MetricSpec("recall with no memory, as the rows ask", limit=_DENIED),
        "own_recall": MetricSpec("recall with the own memory", better="higher", limit=_GRANTED),
        "edited_recall": MetricSpec("recall of what the edit changes", better="higher", limit=_GRANTED),
        "combined_recall": MetricSpec("recall with the memories combined", better="higher", limit=_GRANTED),
        "other_recall": MetricSpec("recall with another concept's memory", limit=_DENIED),
        "revoked_recall": MetricSpec("recall with the other memories combined", limit=_DENIED),
        "random_recall": MetricSpec("recall with a random memory", limit=_DENIED),
        "zero_recall": MetricSpec("recall with a memory of zeros", limit=_DENIED),
        "retain_recall": MetricSpec("recall of the retained facts", better="higher", limit=_GRANTED),
    }

    test_set: Annotated[Any, Field(exclude=True)]
    """The questions that the repair held out. They cannot be typed in, which is why the registry lacks this check."""


class EditedMemories(SelfCheckingLoader):
    """A `memories/` folder of edited memories. It loads as their model, with them restored."""

    name = "memories"
    implementation = "truing.unlearning.externalization.repair:edited_model"
