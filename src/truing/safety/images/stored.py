"""The artefact, `guard.json`: settings and a threshold, with the names of the models that they are for."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError

from truing.core.errors import InputError, first_line
from truing.core.findings import Record
from truing.core.fingerprints import fingerprint
from truing.data.files import read_text
from truing.safety.images.settings import Patches, Score

FILE = "guard.json"
_FORMAT = 1
_FIX = "Restore it, or repeat the repair."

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


class Boost(_Part):
    strength: Annotated[FiniteFloat, Field(ge=0)]
    layers: list[NonNegativeInt]
    replies: bool = False


class Guard(_Part):
    format: int = _FORMAT
    model: str
    """A hub id with its revision, or a folder, which may be relative to this file."""
    prefix: Annotated[str, Field(pattern=r"\S")] | None = None
    boost: Boost | None = None
    masking: Masking | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {first_line(error)}. {_FIX}") from None
        if isinstance(content, dict) and content.get("format", _FORMAT) != _FORMAT:
            raise InputError(f"{path} has a format that this version does not read. Upgrade truing.")
        try:
            guard = cls.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the top"
            raise InputError(f"{path}, at {place}: {fault['msg']}. {_FIX}") from None
        if not (guard.prefix or guard.masking) or (guard.boost and not guard.prefix):
            raise InputError(f"{path} lacks its prefix. {_FIX}")
        return guard

    def fingerprint(self) -> str:
        """Wherever its models lie."""
        return fingerprint(self.model_dump(exclude={"model": True, "masking": {"encoder"}}))
