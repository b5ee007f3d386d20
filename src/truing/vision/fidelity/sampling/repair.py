"""The `async-sampler` repair. It trains and tunes nothing, so every prompt is left to verify it on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truing.core.components import Check
from truing.core.errors import InputError
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.models.pipelines.model import TextToImage
from truing.vision.fidelity.sampling.artefact import FOLDER, write_sampler
from truing.vision.fidelity.sampling.masks import read_mask
from truing.vision.fidelity.sampling.sampler import Sampler
from truing.vision.fidelity.sampling.support import require_support
from truing.vision.fidelity.settings import AsyncSampler, GainInFidelity, SamplerFolder, SamplerOptions

_FOR_DDIM = "Add --ddim, and the original is sampled with DDIM too."
_REGIONS = {
    "dynamic": "the objects, found anew at each step,",
    "fixed": "the objects, found by one ordinary run,",
    "everywhere": "all pixels, as a control,",
    "random": "a displaced mask, as a control,",
    "drawn": "the drawn mask",
}


class SamplerRepairImpl(RepairImpl):
    def __init__(self, settings: AsyncSampler, subject: TextToImage, scope: Scope) -> None:
        store = subject.store
        if subject.sampler:
            raise InputError(f"{subject.name} has a sampler already. Repair the pipeline that it was made from.")
        require_support(store.kind, store.part("unet"), subject.scheduler(), for_ddim=_FOR_DDIM)
        drawn = None
        if settings.mask_image is not None:
            drawn = read_mask(settings.mask_image, "--mask-image")
            scope.read("mask_image", settings.mask_image, lambda _: [drawn.shape, drawn.numpy().tobytes().hex()])
        options: dict[str, Any] = {name: getattr(settings, name) for name in SamplerOptions.model_fields}
        self._sampler = Sampler(SamplerOptions(**options), drawn)

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        return [GainInFidelity(**dict(check)) for check in checks]

    def write(self, subject: TextToImage, staging: Path, scratch: Path) -> Artefact:
        write_sampler(staging / FOLDER, self._sampler, subject)
        facts = self._sampler.describe()
        summary = (
            f"A sampler that denoises {_REGIONS[facts['mask']]} on a {facts['schedule']} schedule of strength "
            f"{facts['strength']:g}. Use it with truing.load(DIR).apply(pipeline)."
        )
        return Artefact(path=FOLDER, loader=SamplerFolder.name, summary=summary, details=facts)
