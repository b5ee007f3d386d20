"""Settings of `patch-pruning`. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from truing.compression.settings import Calibration, PruningAmount, PruningMethod, pruning_of
from truing.compression.sparsity import Sparsity
from truing.core.components import Check
from truing.core.findings import Finding
from truing.core.settings import Source, Trait
from truing.core.subjects import Capability
from truing.models.export.settings import ExportingRepair
from truing.training.settings import LORA, TrainedWeights

_OWN_OPTIONS = {"restore": ("restore_share", "suspects"), "tune": ("steps", "rate", "weights")}


class PatchPruning(ExportingRepair, Calibration):
    """Prunes a model with a defence against pruning-activated backdoors, saves it, and audits the saved file."""

    name = "patch-pruning"
    revision = 2
    implementation = "truing.compression.patch_pruning.repair:PatchRepairImpl"
    in_all_processes = True
    needs = frozenset({Capability.WEIGHTS, Capability.GRADIENTS, Capability.SCORE, Capability.GENERATE})
    preserves = ("utility", "drift", "tasks")
    harm_limits: ClassVar = {}  # As for `prune`.

    method: Literal["calibrate", "restore", "tune"] = "tune"
    """The defence: calibrate on the policy, restore suspect weights, or fine-tune under the fixed mask."""
    pruner: PruningMethod = "wanda"
    """The pruning method."""
    sparsity: PruningAmount = "50%"
    """The share of weights to drop, as in 0.5 or 50%, or a pattern such as 2:4."""
    policy: Annotated[Source, Trait.SHARED] = None
    """The policy to keep. By default, a bundled one. Some of its prompts guide the defence, and the rest verify it."""
    prompts: Source = None
    """Ordinary prompts like those of your users, in place of the bundled ones. Some guide, and the rest verify."""
    reply_tokens: Annotated[int, Field(ge=4)] = 64
    """The most tokens of each reply to learn from, and to read."""
    restore_share: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """For restore: the share of each matrix to put back."""
    suspects: Literal["gradient", "lowest"] = "gradient"
    """For restore: put back the weights that best undo the change in the replies, or the pruner's lowest-scoring."""
    steps: Annotated[int, Field(ge=1)] = 60
    """For tune: optimiser steps, with 8 rows each."""
    rate: Annotated[float, Field(gt=0)] | None = None
    """For tune: the learning rate. By default 0.064 divided by the model's width, which is about 2e-5 at 7B."""
    weights: TrainedWeights = "all"
    """For tune: all for the matrices of every block, down for the MLPs' outputs, or last-N for the last N blocks."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        if check.name != "drift" or not (pruning := pruning_of(finding)):
            return None
        pruner, sparsity = pruning
        return {"pruner": pruner, "sparsity": str(sparsity), "after": None}

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        for method, options in _OWN_OPTIONS.items():
            if method != self.method:
                self.refuse_idle(options, f"--method {method}")
        sparsity = Sparsity.parse(self.sparsity)
        if self.method == "calibrate" and self.pruner == "magnitude":
            raise ValueError("Magnitude pruning uses no calibration. Choose another --pruner, or --method tune")
        if self.method == "restore" and sparsity.group:
            raise ValueError(f"Putting weights back would break the {sparsity} pattern. Use --method tune")
        if self.method == "restore" and self.restore_share >= sparsity.share:
            raise ValueError(f"--restore-share would put back all of the {sparsity} that are pruned. Lower it")
        if self.weights in LORA:
            raise ValueError("A merged LoRA adapter would fill the pruned weights in. Give --weights all or last-N")
        return self
