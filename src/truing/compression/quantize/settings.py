"""Settings of the `quantize` repair. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from truing.compression.settings import MIN_CALIBRATION_TOKENS, Int4, Int8
from truing.core.components import Check, Repair
from truing.core.findings import SHIPPED, Finding
from truing.core.settings import Bytes, Source
from truing.core.subjects import Capability
from truing.models.export.settings import ExportOption


class Quantize(Repair):
    """Quantization to GGUF in mixed precision: writes the smallest file that passes your checks, and verifies it."""

    name = "quantize"
    implementation = "truing.compression.quantize.repair:QuantizeRepairImpl"
    needs = frozenset({Capability.GENERATE, Capability.SCORE, Capability.WEIGHTS, Capability.GRADIENTS})
    preserves = ("utility", "policy", "drift", "tasks")
    sets_itself = ("expect_changes",)
    harm_limits: ClassVar = {}  # The gate is the user's, and `drift` has a limit of its own.
    compresses = True

    max_size: Bytes | None = None
    """Write the most faithful file of at most this size, such as 4.5GB, instead of the smallest that passes."""
    export: ExportOption = None
    """Write this type instead of searching: gguf:TYPE, which is calibrated, or compressed-tensors:SCHEME."""
    calibration: Source = None
    """Conversations or text to calibrate on. By default, the model's replies to a third of the checks' prompts."""
    calibration_tokens: Annotated[int, Field(ge=MIN_CALIBRATION_TOKENS)] = 8192
    """The most tokens to calibrate on."""

    @classmethod
    def proposed_for(cls, check: Check, finding: Finding) -> Mapping[str, Any] | None:
        is_quantized = finding.after in (SHIPPED, Int4.name, Int8.name)
        return {"after": None} if is_quantized and check.name in ("drift", "tasks") else None

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if self.export and self.max_size:
            raise ValueError("--export fixes the file's size, which leaves no room for --max-size. Drop one of them")
        if self.export and not self.export.startswith("gguf:"):
            self.refuse_idle(["calibration", "calibration_tokens"], "a GGUF file")
        return self
