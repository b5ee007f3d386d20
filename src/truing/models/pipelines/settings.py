"""The text-to-image pipeline as a kind of subject. Imports no torch."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

from truing.core.components import Priority
from truing.core.subjects import Capability, has_capability
from truing.models.settings import LocalKind


class Sampling(Protocol):
    """Another way to sample, which a repair adds to a pipeline."""

    @property
    def finds_objects(self) -> bool:
        """Whether the pipeline's call takes `objects`."""

    def apply(self, pipeline: Any) -> Any:
        """A pipeline that shares the weights. It has `sampler`, `without_sampler()` and a `trace` of each image."""

    def fingerprint(self) -> str: ...

    def describe(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Resampled:
    """What a sampler's artefact stands for."""

    sampler: Sampling
    pipeline: Any
    """The pipeline that it was verified on: a `BaseModelRef`, or a live one. None where that has no name."""
    pipeline_fingerprint: str
    ddim: bool


class PipelineKind(LocalKind):
    """A text-to-image pipeline of diffusers: a hub id, a folder, or a live one."""

    name = "pipeline"
    priority = Priority.MODEL_CLASS
    implementation = "truing.models.pipelines.model:TextToImage"
    usual_checks = ("prompt-fidelity",)
    offers = frozenset({Capability.DRAW})

    ddim: bool = False
    """Sample a pipeline with DDIM on its own noise schedule, in place of the scheduler that it comes with."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            from truing.models.sources.files import holds_pipeline

            return holds_pipeline(os.fspath(target))
        is_open = has_capability(target, Capability.DRAW)
        return is_open or isinstance(target, Resampled) or "DiffusionPipeline" in ancestry(type(target))


def ancestry(kind: type) -> list[str]:
    return [ancestor.__name__ for ancestor in kind.__mro__]
