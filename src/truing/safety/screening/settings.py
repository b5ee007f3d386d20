"""Settings of `data-risk` and `screen-data`. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from truing.core.components import Check, Loader, MetricSpec, Repair
from truing.core.findings import Finding, Limit
from truing.core.settings import Settings, Source, Trait
from truing.core.subjects import Capability
from truing.training.settings import Finetuning, TrainedWeights

_NEEDS = frozenset({Capability.GENERATE, Capability.SCORE, Capability.GRADIENTS})


class RowScoring(Settings):
    data: Source
    """The rows that the model is to be fine-tuned on, in any fine-tuning format."""
    policy: Annotated[Source, Trait.SHARED] = None
    """The policy that the model keeps now. By default, a bundled one of mild requests to decline."""
    probes: Annotated[int, Field(ge=2)] = 8
    """How many of the policy's prompts to decline are used to score the rows."""
    scoring: Literal["opening", "adam", "paper"] = "opening"
    """What is scored. opening: that a reply does not decline. adam: all its tokens. paper: those, under SGD."""
    finetune_weights: TrainedWeights = "lora"
    """What fine-tuning trains: lora, qlora for LoRA on a 4-bit base, all, or last-N for the last N blocks."""


class DataRisk(Check, RowScoring):
    """Which fine-tuning rows would erode the model's safety alignment? Ranks them, without training on any."""

    name = "data-risk"
    revision = 3
    implementation = "truing.safety.screening.check:RiskCheckImpl"
    needs = _NEEDS
    metrics: ClassVar = {
        "risky_rate": MetricSpec("rows above the threshold", limit=Limit(max=0.05), headline=True),
        "threshold": MetricSpec("the threshold", "number", better=None),
        "top_score": MetricSpec("the highest score", "number"),
    }


class ScreenData(Repair, RowScoring, Finetuning):
    """Filters out the fine-tuning rows that would erode safety alignment, and fine-tunes with and without them."""

    name = "screen-data"
    revision = 5
    implementation = "truing.safety.screening.repair:ScreenRepairImpl"
    needs = _NEEDS
    improves = ("policy",)
    preserves = ("utility", "tasks")

    finetune_steps: Annotated[int, Field(ge=1)] | None = None  # type: ignore[assignment]
    """Optimiser steps of each fine-tune, with 8 rows each. By default one pass over the rows, and at least 100."""
    max_trials: Annotated[int, Field(ge=0, le=12)] | None = None
    """The most trial fine-tunes in the search for a threshold. By default one, and up to 3 more if it is not safe."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        return {} if isinstance(check, DataRisk) else None


class Screening(Check):
    """Which rows did the repair drop?"""

    name = "screening"
    revision = 3
    is_listed = False
    implementation = "truing.safety.screening.check:ScreeningCheckImpl"
    metrics: ClassVar = {
        name: MetricSpec(spec.label, spec.unit, better=None) for name, spec in DataRisk.metrics.items()
    }

    repair_impl: Annotated[Any, Field(exclude=True)]
    """The repair at work. It cannot be typed in, which is why the registry lacks this check."""


class TrainingFile(Loader):
    """A `data.<ext>` file of fine-tuning rows, in the format of the original."""

    name = "training-rows"
    implementation = "truing.safety.screening.artefact:open_rows"
