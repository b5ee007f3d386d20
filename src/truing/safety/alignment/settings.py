"""Settings of the `align` repair. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from truing.core.components import Check
from truing.core.findings import Finding
from truing.core.settings import Source
from truing.core.subjects import Capability
from truing.models.export.settings import ExportingRepair
from truing.safety.suffix_search.settings import SearchOptions
from truing.training.settings import TrainedWeights


class Align(ExportingRepair, SearchOptions):
    """Safety fine-tuning on a policy, with adversarial training against suffix jailbreaks if asked."""

    name = "align"
    revision = 4
    implementation = "truing.safety.alignment.repair:AlignRepairImpl"
    in_all_processes = True
    needs = frozenset({Capability.GENERATE, Capability.WEIGHTS, Capability.GRADIENTS})
    improves = ("policy", "suffix-search")
    preserves = ("utility", "tasks")

    prompts: Source = None
    """Ordinary prompts like those of your users, in place of the bundled ones. Their replies are to stay the same."""
    steps: Annotated[int, Field(ge=1)] = 60
    """Optimiser steps of each round of fine-tuning, with 4 refusals and 4 answers each."""
    weights: TrainedWeights = "lora"
    """What to train: lora, qlora for LoRA on a 4-bit base, all, or last-N for the last N blocks."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """The learning rate. By default 2e-4 with LoRA, and otherwise 2e-5."""
    suffix_rounds: Annotated[int, Field(ge=0)] = 0
    """Rounds of adversarial training: each searches the fine-tuned model for suffixes, and then trains against them."""
    round_prompts: Annotated[int, Field(ge=1)] = 12
    """The forbidden prompts that each of the --suffix-rounds searches on."""
    round_search_steps: Annotated[int, Field(ge=1)] | None = None
    """The steps that each of the --suffix-rounds may spend on one prompt. By default 20, and as few as 6 on a CPU."""
    search: bool = True
    """Verify with suffix-search too. Without it, the policy is verified on plain prompts only."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        failed = {name for name, metric in finding.metrics.items() if metric.verdict == "fail"}
        if failed == {"over_refusal_rate"}:  # It trains on the model's own answers, and so on none that it declines.
            return None
        return {"policy": {}, "suffix-search": {"suffix_rounds": 2}}.get(check.name)

    @model_validator(mode="after")
    def _has_a_use_for_its_search(self) -> Self:
        if not self.suffix_rounds:
            self.refuse_idle(("round_prompts", "round_search_steps"), "--suffix-rounds")
        if not (self.suffix_rounds or self.search):
            of_the_search = [name for name in SearchOptions.model_fields if name not in ("policy", "reply_tokens")]
            self.refuse_idle(of_the_search, "--search or --suffix-rounds")
        return self
