"""The formats that a repair can export. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BeforeValidator

from truing.core.components import Repair
from truing.core.errors import suggest

GGUF, COMPRESSED_TENSORS = "gguf", "compressed-tensors"
TYPES = {
    GGUF: (
        *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
        *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K"),
    ),
    COMPRESSED_TENSORS: ("W8A16", "W4A16"),
}


@dataclass(frozen=True)
class ExportTarget:
    format: str
    type: str

    @classmethod
    def parse(cls, text: str) -> Self:
        format, _, type = (part.strip() for part in text.partition(":"))
        target = cls(format.lower().replace("_", "-"), type.upper())
        if target.format not in TYPES or not type:
            raise ValueError("give a format and a type, as in gguf:Q4_K_M or compressed-tensors:W4A16")
        if target.type not in (known := TYPES[target.format]):
            raise ValueError(f"{target.format} has no such type. {suggest(target.type, known)}")
        return target

    def __str__(self) -> str:
        return f"{self.format}:{self.type}"

    @property
    def file_name(self) -> str:
        return f"model-{self.type}" + ".gguf" * (self.format == GGUF)

    @property
    def is_quantized(self) -> bool:
        return self.type not in ("F32", "F16", "BF16")


def _as_target(value: Any) -> str:
    return str(ExportTarget.parse(str(value)))


ExportOption = Annotated[str, BeforeValidator(_as_target)] | None


class ExportingRepair(Repair):
    """A repair whose artefact is a language model."""

    export: ExportOption = None
    """Also write the model as gguf:TYPE or compressed-tensors:SCHEME, as in gguf:Q4_K_M, and verify that file."""

    @property
    def export_target(self) -> ExportTarget | None:
        return ExportTarget.parse(self.export) if self.export else None
