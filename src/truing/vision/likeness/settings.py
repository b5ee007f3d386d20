"""Settings of `human-likeness` and `low-pass`, and of the subjects that they bring. Imports no torch."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from truing.core.components import Check, MetricSpec, Priority, Repair, SelfCheckingLoader, SubjectKind
from truing.core.files import user_path
from truing.core.findings import Limit
from truing.core.settings import Settings, Source, Trait, comma_separated
from truing.core.subjects import Capability
from truing.models.settings import LocalKind
from truing.vision.likeness.trial_files import holds_trials

MAX_ACCURACY_LOST = 0.10
_IMAGE_CAPABILITIES = frozenset({Capability.CLASSIFY, Capability.MATCH})
_METHOD_OF = {"sigma": "blur", "size": "resize", "steps": "learned", "rate": "learned", "l1_weight": "learned"}


class StudyOptions(Settings):
    """The options that say what is shown, who saw it, and how an image-text model is asked."""

    images: Annotated[Source, Trait.SHARED] = None
    """The images that people saw, in a folder for each data set, such as cue-conflict. Stored trials need none."""
    humans: Annotated[Source, Trait.SHARED] = None
    """People's trials: the raw-data folder of the model-vs-human benchmark, or a zip or tar archive of it."""
    templates: Annotated[Source, Trait.SHARED] = None
    """For an image-text model: a file of prompts, one a line, with {} for the class. By default, "a photo of a {}."."""
    imagenet_names: Annotated[Source, Trait.SHARED] = None
    """For an image-text model: a file of ImageNet's 1,000 class names, one a line. By default the model is asked for
    the benchmark's 16 classes directly."""


class HumanLikeness(Check, StudyOptions):
    """Error consistency and shape bias: does an image model err where people do, and go by shape as they do?"""

    name = "human-likeness"
    implementation = "truing.vision.likeness.check:LikenessCheckImpl"
    needs_one_of = _IMAGE_CAPABILITIES | {Capability.TRIALS}
    metrics: ClassVar = {
        "error_consistency": MetricSpec("error consistency", "number", "higher", headline=True, plotted=True),
        "shape_bias": MetricSpec("shape bias", better="higher", plotted=True),
        "accuracy": MetricSpec("accuracy", better="higher", plotted=True),
        "accuracy_difference": MetricSpec("the squared difference from people's accuracy", "number"),
        "observed_consistency": MetricSpec("the share of images on which model and person fare alike", better="higher"),
        "consistency_change": MetricSpec("the change in error consistency", "number", "higher"),
        "accuracy_change": MetricSpec("the change in accuracy", "share_change", "higher"),
    }


class LowPass(Repair, StudyOptions):
    """Low-pass filtering of a frozen image model's input, to raise its error consistency and shape bias."""

    name = "low-pass"
    revision = 2
    implementation = "truing.vision.likeness.filtering.repair:LowPassRepairImpl"
    in_all_processes = True
    needs_one_of = _IMAGE_CAPABILITIES
    improves = (HumanLikeness.name,)
    harm_limits: ClassVar = {
        HumanLikeness.name: {"consistency_change": Limit(min=0.005), "accuracy_change": Limit(min=-MAX_ACCURACY_LOST)}
    }

    method: Literal["blur", "resize", "csf", "learned"] = "blur"
    """The filter: a Gaussian blur, shrinking and enlarging, human contrast sensitivity, or a learned Fourier filter."""
    sigma: Annotated[
        tuple[Annotated[float, Field(gt=0, le=50)], ...], BeforeValidator(comma_separated), Field(min_length=1)
    ] = (1.0, 1.5, 2.0, 2.5, 3.0, 4.0)
    """For blur: the widths to choose from, in pixels of a 224-pixel image. One width is used as it is."""
    size: Annotated[
        tuple[Annotated[int, Field(ge=2, lt=224)], ...], BeforeValidator(comma_separated), Field(min_length=1)
    ] = (160, 128, 96, 80, 64, 48)
    """For resize: the sizes to choose from, in pixels of the shorter side. One size is used as it is."""
    tuning_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the pictured objects on which the filter is chosen or learned. It is verified on the others."""
    steps: Annotated[int, Field(ge=1)] = 400
    """For learned: optimiser steps, with 8 images each."""
    rate: Annotated[float, Field(gt=0)] = 0.01
    """For learned: the learning rate of the filter's gains."""
    l1_weight: Annotated[float, Field(ge=0)] = 5e-5
    """For learned: the weight of the gains' L1 norm in the loss. A higher one lets less through."""

    @property
    def widths(self) -> tuple[float, ...]:
        return tuple(dict.fromkeys({"blur": self.sigma, "resize": self.size}.get(self.method, ())))

    @property
    def tunes(self) -> bool:
        return self.method == "learned" or len(self.widths) > 1

    @model_validator(mode="after")
    def _uses_every_option(self) -> Self:
        for name, method in _METHOD_OF.items():
            if method != self.method:
                self.refuse_idle([name], f"--method {method}")
        if "tuning_share" in self.model_fields_set and not self.tunes:
            raise ValueError("--tuning-share has no part where there is nothing to choose or learn. Drop it")
        return self


class TrialsKind(SubjectKind):
    """A model's stored trials, as model-vs-human writes them: a folder, an archive or one CSV file."""

    name = "trials"
    priority = Priority.CONTENT
    implementation = "truing.vision.likeness.trials:open_trials"
    usual_checks = (HumanLikeness.name,)
    offers = frozenset({Capability.TRIALS})

    observer: Annotated[str | None, Trait.OF_SUBJECT] = None
    """The model to examine, where the stored trials are those of several."""

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            return holds_trials(user_path(target))
        return getattr(type(target), "kind", None) == cls.name  # A DataFrame's may be a column.


class FilteredKind(LocalKind):
    """An image model behind the filter that low-pass wrote: that repair's folder."""

    name = "filtered-model"
    priority = Priority.CONTENT
    implementation = "truing.vision.likeness.filtering.artefact:open_filtered"
    usual_checks = (HumanLikeness.name,)
    offers = _IMAGE_CAPABILITIES

    @classmethod
    def recognises(cls, target: Any) -> bool:
        # By module, since importing the classes would import torch.
        return type(target).__module__.startswith("truing.vision.likeness.filtering.")


class FilterFile(SelfCheckingLoader):
    """A `filter.safetensors`. It loads as its model, with that filter on the input."""

    name = "filter"
    implementation = "truing.vision.likeness.filtering.artefact:read_filter"
