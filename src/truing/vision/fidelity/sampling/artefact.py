"""The sampler on disk: its settings, the pipeline that it was verified on, and any hand-drawn mask."""

from pathlib import Path
from typing import Literal

from truing.core.components import Loader
from truing.core.findings import Record
from truing.data.images import as_pillow
from truing.data.stored import read_stored
from truing.models.pipelines.model import TextToImage
from truing.models.pipelines.settings import Resampled
from truing.models.sources.base_model_ref import BaseModelRef
from truing.vision.fidelity.sampling.masks import read_mask
from truing.vision.fidelity.sampling.sampler import Sampler
from truing.vision.fidelity.settings import SamplerOptions

FOLDER = "sampler"
_SETTINGS, _MASK = "sampler.json", "mask.png"


class _Stored(Record):
    format: Literal[1] = 1
    sampler: SamplerOptions
    has_mask: bool
    ddim: bool
    pipeline: str | None
    pipeline_fingerprint: str


def write_sampler(folder: Path, sampler: Sampler, subject: TextToImage) -> None:
    stored = _Stored(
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
    stored = read_stored(folder / _SETTINGS, _Stored)
    sampler = Sampler(stored.sampler, read_mask(folder / _MASK) if stored.has_mask else None)
    named = BaseModelRef(stored.pipeline, folder / _SETTINGS, "pipeline") if stored.pipeline else None
    return Resampled(sampler, named, stored.pipeline_fingerprint, stored.ddim)
