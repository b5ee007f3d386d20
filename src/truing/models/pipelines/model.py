"""A text-to-image pipeline of diffusers as a subject."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from truing.core import progress
from truing.core.errors import InputError, first_line
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability, Model, Work
from truing.models.nn.devices import enough_memory, estimate_seconds, free_memory
from truing.models.nn.layers import without_dropout
from truing.models.pipelines.diffusers_utils import Part, arguments_of, diffusers_quietly, shallow_copy, with_ddim
from truing.models.pipelines.settings import PipelineKind, Resampled
from truing.models.pipelines.weights import DENOISERS, LivePipeline, StoredPipeline
from truing.models.sources.base_model_ref import BaseModelRef

_DEFAULT_BATCH = 4
_DEFAULT_STEPS, _DEFAULT_SIDE = 50, 64
_PIXELS_PER_CELL = 8  # Along each side of a latent.
_CELLS_PER_TOKEN = 9  # Most of a denoiser's weights work on a grid that is coarser than its latent.
# Pipelines that start from an image, or make something else, show it by these arguments.
_NOT_FROM_TEXT_ALONE = {"strength", "mask_image", "controlnet_conditioning_scale", "num_frames", "audio_length_in_s"}
_NO_SCHEDULER = Part("no scheduler", {})
_APPLY_IT = "Load a pipeline, and use truing.load(DIR).apply(pipeline)."


@dataclass(frozen=True)
class GeneratedImage:
    pixels: np.ndarray | None
    """Bytes: rows, columns and RGB. None where there is a `fault`."""
    fault: str | None = None
    trace: Any = None
    """What an added sampler did."""


class TextToImage(Model):
    kind = "text-to-image pipeline"
    capabilities = frozenset({Capability.DRAW})

    def __init__(self, settings: PipelineKind, target: Any) -> None:
        self._settings = settings
        self._added = target if isinstance(target, Resampled) else None
        self._target = self._added.pipeline if self._added else target
        self._pipeline: Any = None
        self.sampler = self._added.sampler if self._added else None
        if hasattr(target, "without_sampler"):
            self._target, self.sampler = target.without_sampler(), target.sampler
        self.ddim = settings.ddim or bool(self._added and self._added.ddim)
        self.batch_size = settings.batch_size if "batch_size" in settings.model_fields_set else _DEFAULT_BATCH
        # A sampler can be applied to the user's own pipeline, even where the one that it was verified on is gone.
        self.name = "a pipeline with a sampler" if self._added else self.store.name
        if isinstance(self._target, BaseModelRef):
            self.name = f"{self._target.name} with a sampler"

    @cached_property
    def store(self) -> StoredPipeline | LivePipeline:
        store = self._open()
        arguments = arguments_of(store.kind.__call__)
        if not {"prompt", "height", "generator"} <= arguments or arguments & _NOT_FROM_TEXT_ALONE:
            raise InputError(f"{store.name} is a {store.kind.__name__}. Give a pipeline that draws from text alone.")
        scheduler, config = store.part("scheduler") or _NO_SCHEDULER
        if self.ddim and "beta_schedule" not in config:
            raise InputError(f"{store.name} has {scheduler}, whose noise schedule DDIM cannot follow. Drop --ddim.")
        if self._added and store.fingerprint != self._added.pipeline_fingerprint:
            raise InputError(f"{store.name} has changed since this sampler was verified on it. {_APPLY_IT}")
        return store

    @property
    def pipeline(self) -> Any:
        """The pipeline of diffusers, with any sampler in place."""
        if self._pipeline is None:
            with progress.task("loading weights", 1, logged=False):
                base = self.store.load()
            # Sampling changes a scheduler's state.
            base = shallow_copy(base, scheduler=copy.deepcopy(getattr(base, "scheduler", None)))
            self._pipeline = self.apply(base) if self.sampler else with_ddim(base) if self.ddim else base
        return self._pipeline

    def apply(self, pipeline: Any) -> Any:
        """A shallow copy of the given pipeline, which shares its weights and uses this repair's sampler."""
        if self.sampler is None:
            raise InputError(f"{self.name} has no sampler to apply. Load the folder that async-sampler wrote.")
        can_change = self.ddim and "beta_schedule" in getattr(getattr(pipeline, "scheduler", None), "config", ())
        return self.sampler.apply(with_ddim(pipeline) if can_change else pipeline)

    def scheduler(self) -> Part:
        own = self.store.part("scheduler") or _NO_SCHEDULER
        return Part("DDIMScheduler", own.config) if self.ddim else own

    def takes(self, argument: str) -> bool:
        """Whether the argument of a call has any effect. A pipeline takes `eta`, whether or not its scheduler does."""
        if argument == "eta":
            with diffusers_quietly() as diffusers:
                scheduler = getattr(diffusers, self.scheduler().kind, None)
            if scheduler and "eta" not in arguments_of(scheduler.step):
                return False
        return argument in arguments_of(self.store.kind.__call__)

    def generate(
        self, prompts: Sequence[str], seeds: Sequence[int], objects: Sequence[Any], options: Mapping[str, Any]
    ) -> list[GeneratedImage]:
        """An image's noise depends on its seed alone, and not on its batch or its device."""
        pipeline = shallow_copy(self.pipeline, _progress_bar_config={"disable": True})
        options = {**options, "generator": [torch.Generator().manual_seed(seed) for seed in seeds]}
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(prompts)
        if self.sampler and self.sampler.finds_objects:
            options["objects"] = list(objects)
        with ExitStack() as held:
            held.enter_context(diffusers_quietly())
            held.enter_context(enough_memory("Lower --batch-size, or --height and --width."))
            for part in pipeline.components.values():
                if isinstance(part, torch.nn.Module):
                    held.enter_context(without_dropout(part))
            try:
                output = pipeline(prompt=list(prompts), output_type="np", **options)
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{self.name} cannot draw with these options: {first_line(error)}.") from None
        blocked = getattr(output, "nsfw_content_detected", None) or [False] * len(prompts)
        traces = getattr(pipeline, "trace", None) or [None] * len(prompts)
        return [_to_image(*parts) for parts in zip(output.images, blocked, traces, strict=True)]

    def work(self, images: int, options: Mapping[str, Any]) -> Work:
        config = next((part.config for name in DENOISERS if (part := self.store.part(name))), {})
        side = int(np.mean(config.get("sample_size") or _DEFAULT_SIDE))
        rows, columns = (
            options.get(length, _PIXELS_PER_CELL * side) // _PIXELS_PER_CELL for length in ("height", "width")
        )
        calls = 2 * images * options.get("num_inference_steps", _DEFAULT_STEPS)
        return Work(read_tokens=calls * rows * columns // _CELLS_PER_TOKEN)

    def complete(self, target: Any) -> Any:
        """A sampler that was made from this live pipeline gets it back."""
        is_unnamed = isinstance(target, Resampled) and target.pipeline is None
        return replace(target, pipeline=self._target) if is_unnamed else target

    def fingerprint(self) -> str:
        added = self.sampler.fingerprint() if self.sampler else None
        return fingerprint([self.store.fingerprint, self._settings.dtype, self.ddim, added])

    def describe(self) -> dict[str, Any]:
        store = self.store
        facts = {
            "architecture": store.kind.__name__,
            "scheduler": self.scheduler().kind,
            "parameters": store.parameters,
            "device": str(store.device),
            "dtype": str(store.dtype).removeprefix("torch."),
        }
        return store.describe() | facts | ({"sampler": self.sampler.describe()} if self.sampler else {})

    def seconds(self, work: Work) -> float:
        return estimate_seconds(work, self.store.parameters, self.store.device, self.store.dtype)

    def release(self) -> None:
        if self._pipeline is not None:
            self._pipeline = None
            free_memory(self.store.parameters)

    def _open(self) -> StoredPipeline | LivePipeline:
        target = self._target.find() if isinstance(self._target, BaseModelRef) else self._target
        if target is None:
            raise InputError(f"This sampler was verified on a live pipeline, which is not in its folder. {_APPLY_IT}")
        if isinstance(target, str | os.PathLike):
            return StoredPipeline(os.fspath(target), self._settings)
        self._settings.refuse_moving()
        return LivePipeline(target)


def _to_image(image: np.ndarray, is_blocked: bool, trace: Any) -> GeneratedImage:
    if is_blocked:
        return GeneratedImage(None, "the pipeline's safety checker blanked the image")
    if not np.isfinite(image).all():
        return GeneratedImage(None, "the image held values that are not finite, as happens in float16 (see --dtype)")
    return GeneratedImage((image.clip(0, 1) * 255).round().astype(np.uint8), trace=trace)
