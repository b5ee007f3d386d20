"""The artefact, `guard.json`: settings and a threshold, with the names of the models that they are for."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, FiniteFloat, NonNegativeInt

from truing.core.errors import InputError
from truing.core.findings import Record
from truing.core.fingerprints import fingerprint
from truing.data.stored import RESTORE, read_stored
from truing.safety.images.settings import Patches, Score

FILE = "guard.json"

_Texts = Annotated[list[str], Field(min_length=1)]


class _Part(Record):
    model_config = ConfigDict(extra="forbid")


class Masking(_Part):
    encoder: str
    encoder_fingerprint: str
    wordings: Annotated[dict[str, _Texts], Field(min_length=1)]
    """By category."""
    neutral: _Texts
    patches: Patches
    grid: Annotated[int, Field(ge=1, le=256)]
    score: Score
    epsilon: Annotated[FiniteFloat, Field(gt=0)]
    threshold: FiniteFloat
    """A patch that scores below it is masked."""
    false_alarms: FiniteFloat
    """The share of clean images that the threshold was set for."""
    paper_counts_neutral: bool = True
    """Whether the `paper` score's entropy is over the neutral texts too, as in a file that lacks this key."""


class Boost(_Part):
    strength: Annotated[FiniteFloat, Field(ge=0)]
    layers: list[NonNegativeInt]
    replies: bool = False


class Guard(_Part):
    format: Literal[1] = 1
    model: str
    """A hub id with its revision, or a folder, which may be relative to this file."""
    prefix: Annotated[str, Field(pattern=r"\S")] | None = None
    boost: Boost | None = None
    masking: Masking | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        guard = read_stored(path, cls)
        if not (guard.prefix or guard.masking) or (guard.boost and not guard.prefix):
            raise InputError(f"{path} lacks its prefix. {RESTORE}")
        return guard

    def fingerprint(self) -> str:
        """Independent of where its models are stored."""
        left_out = {"encoder"}
        if self.masking and self.masking.paper_counts_neutral:  # A file that lacks the key keeps its fingerprint.
            left_out.add("paper_counts_neutral")
        return fingerprint(self.model_dump(exclude={"model": True, "masking": left_out}))
