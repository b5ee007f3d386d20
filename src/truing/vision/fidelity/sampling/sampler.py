"""Asynchronous sampling through a diffusers pipeline's own call, with another scheduler and UNet hooks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from truing import compat
from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed, fingerprint
from truing.models.backends.transformers.weights import tensors_fingerprint
from truing.models.pipelines.diffusers_utils import part_of, shallow_copy
from truing.vision.fidelity.sampling.masks import AttentionMask, FixedMask, GivenMask, RandomMask, read_mask, words_of
from truing.vision.fidelity.sampling.scheduler import PixelScheduler, Regions
from truing.vision.fidelity.sampling.support import require_support
from truing.vision.fidelity.sampling.unets import CrossAttention, TimestepMap
from truing.vision.fidelity.settings import SamplerOptions

_FOR_DDIM = "Set pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)."
_CALLBACKS = ("callback", "callback_on_step_end")


@dataclass(frozen=True)
class Trace:
    """The sampling history of one image. Each tensor is (steps, latent rows, latent columns)."""

    timesteps: Tensor
    strengths: Tensor
    """The mask strengths of each step: 0 outside the objects."""


@dataclass(frozen=True)
class Sampler:
    options: SamplerOptions
    drawn: Tensor | None = None
    """A hand-drawn mask, which takes the place of attention."""

    @property
    def finds_objects(self) -> bool:
        return self.drawn is None and self.options.mask != "everywhere"

    def apply(self, pipeline: Any) -> Any:
        _require_support(pipeline)
        base = pipeline.without_sampler() if isinstance(pipeline, _Asynchronous) else pipeline
        return shallow_copy(base, _asynchronous(base.__class__), sampler=self, trace=[])

    def fingerprint(self) -> str:
        mask = tensors_fingerprint({} if self.drawn is None else {"": self.drawn})
        return fingerprint([self.options.identity(), mask])

    def describe(self) -> dict[str, Any]:
        return self.options.identity(with_defaults=True) | ({} if self.drawn is None else {"mask": "drawn"})


class _Asynchronous:
    """Marks the pipeline classes that `_asynchronous` makes."""

    without_sampler: Callable[[], Any]


@cache
def _asynchronous(base: Any) -> type:
    """A subclass, so that `to`, LoRA and the rest still work. It keeps the base's name, and so saves as the base."""

    def __call__(self: Any, *arguments: Any, objects: Any = None, mask: Any = None, **keywords: Any) -> Any:
        _, *named = signature(base.__call__).bind(self, *arguments).arguments.items()
        call = _Call(self, dict(**dict(named), **keywords))
        output, self.trace = call.run(call.regions(objects, mask))
        return output

    def without_sampler(self: Any) -> Any:
        return shallow_copy(self, base)

    members = {"__call__": __call__, "without_sampler": without_sampler, "__module__": base.__module__}
    return type(base.__name__, (base, _Asynchronous), members)


class _Call:
    def __init__(self, pipeline: Any, arguments: dict[str, Any]) -> None:
        _require_support(pipeline)  # Its scheduler may have been changed since.
        if arguments.get("denoising_end") is not None:
            raise InputError("denoising_end would hand on latents whose pixels have different noise. Drop it.")
        self._pipeline = pipeline
        self._arguments = arguments
        self._options: SamplerOptions = pipeline.sampler.options
        prompt: Any = arguments.get("prompt")
        embeddings: Any = arguments.get("prompt_embeds")
        self._prompts = [prompt] if isinstance(prompt, str) else prompt
        if self._prompts is None and embeddings is None:
            raise InputError("Give a prompt.")
        self._count = len(embeddings if self._prompts is None else self._prompts)
        self._each = arguments.get("num_images_per_prompt") or 1
        self._attention: CrossAttention | None = None

    def regions(self, objects: Any, mask: Any) -> Regions:
        options, sampler = self._options, self._pipeline.sampler
        if mask is not None and objects is not None:
            raise InputError("A mask takes the place of objects. Give one or the other.")
        if objects is not None and not sampler.finds_objects:
            own = "slows every pixel" if sampler.drawn is None else "has a drawn mask"
            raise InputError(f"This sampler {own}, and has no use for objects. Drop them.")
        if mask is not None or not sampler.finds_objects:
            default = torch.ones(1, 1) if sampler.drawn is None else sampler.drawn
            masks = [
                default if one is None else read_mask(one) for one in self._for_each(mask, "masks", _is_list(mask))
            ]
            return GivenMask(self._repeated([options.strength * one for one in masks]))
        if self._prompts is None:
            raise InputError("Objects are found by their words, and prompt_embeds has none. Give a prompt, or a mask.")
        are_many = _is_list(objects) and any(not isinstance(one, str) for one in objects)
        named = zip(self._prompts, self._for_each(objects, "lists of objects", are_many), strict=True)
        words = self._repeated([words_of(self._pipeline, prompt, given, options.strength) for prompt, given in named])
        self._attention = attention = CrossAttention(self._pipeline.unet, len(words))
        if options.mask == "dynamic":
            return AttentionMask(attention, words, options.mask_threshold)
        if options.mask == "random":
            return RandomMask(attention, words, options.mask_threshold, self._seeds())
        survey = FixedMask(attention, words, options.mask_threshold)
        with self._noise_kept():
            self.run(survey, output_type="latent", **{name: None for name in _CALLBACKS if name in self._arguments})
        self._attention = None
        return survey.found()

    def run(self, regions: Regions, **changed: Any) -> tuple[Any, list[Trace]]:
        pipeline, images = self._pipeline, self._count * self._each
        scheduler = PixelScheduler(pipeline.scheduler, self._options.schedule, regions)
        timesteps = TimestepMap(pipeline.unet, lambda features: scheduler.timestep_map(features[:images]))
        with timesteps.applied(), self._attention.recording() if self._attention else nullcontext():
            output = shallow_copy(pipeline.without_sampler(), scheduler=scheduler)(**self._arguments | changed)
        maps = (torch.stack(maps, 1).cpu() for maps in (scheduler.timestep_maps, scheduler.strength_maps))
        return output, [Trace(*parts) for parts in zip(*maps, strict=True)]

    def _for_each(self, given: Any, what: str, are_many: bool) -> Sequence[Any]:
        if are_many and len(given) != self._count:
            raise InputError(f"There are {len(given)} {what} for {self._count} prompts. Give one, or one for each.")
        return given if are_many else [given] * self._count

    def _repeated(self, rows: Sequence[Any]) -> list[Any]:
        return [row for row in rows for _ in range(self._each)]

    def _generators(self) -> list[torch.Generator]:
        given: Any = self._arguments.get("generator")
        return list(given) if _is_list(given) else [given] if given else []

    def _seeds(self) -> list[int]:
        prompts, generators = self._repeated(self._prompts or []), self._generators() or [torch.default_generator]
        if len(generators) == len(prompts):
            return [derive_seed(one.initial_seed(), prompt) for one, prompt in zip(generators, prompts, strict=True)]
        return [derive_seed(generators[0].initial_seed(), prompt, row) for row, prompt in enumerate(prompts)]

    @contextmanager
    def _noise_kept(self) -> Iterator[None]:
        """What is sampled after the block gets the same noise as what is sampled in it."""
        device, states = compat.execution_device(self._pipeline), [(one, one.get_state()) for one in self._generators()]
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
        for generator, state in states:
            generator.set_state(state)


def _require_support(pipeline: Any) -> None:
    require_support(type(pipeline), part_of(pipeline, "unet"), part_of(pipeline, "scheduler"), for_ddim=_FOR_DDIM)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
