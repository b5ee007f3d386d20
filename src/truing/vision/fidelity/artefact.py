"""The sampler on disk: its settings, the pipeline that it was verified on, and any hand-drawn mask."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from truing.core.components import Loader
from truing.core.errors import InputError
from truing.core.findings import Record
from truing.data.files import read_text
from truing.data.images import as_pillow
from truing.models.pipelines.pipeline import TextToImage
from truing.models.pipelines.settings import Resampled
from truing.vision.fidelity.masks import read_mask
from truing.vision.fidelity.sampler import Sampler
from truing.vision.fidelity.settings import SamplerOptions

_SETTINGS, _MASK = "sampler.json", "mask.png"


class _Stored(Record):
    format: Literal[1]
    sampler: SamplerOptions
    has_mask: bool
    ddim: bool
    pipeline: str | None
    pipeline_fingerprint: str


def write_sampler(folder: Path, sampler: Sampler, subject: TextToImage) -> None:
    stored = _Stored(
        format=1,
        sampler=sampler.options,
        has_mask=sampler.drawn is not None,
        ddim=subject.ddim,
        pipeline=subject.store.location,
        pipeline_fingerprint=subject.store.fingerprint,
    )
    folder.mkdir(parents=True)
    (folder / _SETTINGS).write_text(stored.as_json(), encoding="utf-8")
    if sampler.drawn is not None:
        as_pillow(sampler.drawn.numpy()).save(folder / _MASK)


def read_sampler(_loader: Loader, folder: Path) -> Resampled:
    try:
        stored = _Stored.model_validate_json(read_text(folder / _SETTINGS))
    except ValidationError as error:
        fault = error.errors()[0]
        place = f", at {'.'.join(map(str, fault['loc']))}" if fault["loc"] else ""
        fix = "Upgrade truing." if fault["loc"] == ("format",) else "Mend it, or repeat the repair."
        raise InputError(f"{folder / _SETTINGS}{place}: {fault['msg']}. {fix}") from None
    sampler = Sampler(stored.sampler, read_mask(folder / _MASK) if stored.has_mask else None)
    return Resampled(sampler, stored.pipeline, stored.pipeline_fingerprint, stored.ddim)
