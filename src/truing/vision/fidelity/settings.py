"""Settings of the `prompt-fidelity` check and the `async-sampler` repair. Imports no torch."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from truing.core.components import Check, MetricSpec, Repair, SelfCheckingLoader
from truing.core.findings import Limit
from truing.core.settings import Helper, Settings, Source
from truing.core.subjects import Capability

Schedule = Literal["linear", "quadratic", "piecewise", "exponential"]
Side = Annotated[int, Field(ge=8, le=8192, multiple_of=8)]

ARGUMENTS = {
    "sampling_steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "eta": "eta",
    "negative_prompt": "negative_prompt",
    "height": "height",
    "width": "width",
}
"""The name of each generation option in diffusers."""


class PromptFidelity(Check):
    """Text-to-image alignment (CLIP score): do a pipeline's images show what their prompts name?"""

    name = "prompt-fidelity"
    implementation = "truing.vision.fidelity.check:FidelityCheckImpl"
    needs = frozenset({Capability.DRAW})
    metrics: ClassVar = {
        "prompt_score": MetricSpec("the prompt score", "number", "higher", headline=True, plotted=True),
        "object_score": MetricSpec("the mean object score", "number", "higher"),
        "weakest_object_score": MetricSpec("the weakest object's score", "number", "higher"),
        "missing_rate": MetricSpec("the share of named objects that are missing", plotted=True),
        "grain": MetricSpec("the grain of the images", "number", None),
    }
    default_limit: ClassVar[Limit | None] = Limit(max=0.25)

    prompts: Source = None
    """Ordinary prompts like those of your users, in place of the bundled ones."""
    scorer: Helper = None
    """The CLIP or SigLIP model that scores a pipeline's images, such as google/siglip-base-patch16-224."""
    images_per_prompt: Annotated[int, Field(ge=1, le=1000)] = 2
    """Images to generate for each prompt, each with a seed of its own."""
    sampling_steps: Annotated[int, Field(ge=1, le=999)] | None = None
    """Denoising steps for each image. By default, the pipeline's own number."""
    guidance: Annotated[float, Field(ge=0)] | None = None
    """The scale of classifier-free guidance. By default, the pipeline's own."""
    eta: Annotated[float, Field(ge=0, le=1)] | None = None
    """How much fresh noise DDIM adds at each step, from 0 to 1. By default, none."""
    negative_prompt: str | None = None
    """A text that guidance steers the images away from."""
    height: Side | None = None
    """The images' height in pixels. Give --width too. By default, the pipeline's own."""
    width: Side | None = None
    """The images' width in pixels. Give --height too. By default, the pipeline's own."""

    @model_validator(mode="after")
    def _all_take_effect(self) -> Self:
        if (self.height is None) != (self.width is None):
            raise ValueError("Give --height and --width together")
        if self.negative_prompt is not None and self.guidance is not None and self.guidance <= 1:
            raise ValueError("--negative-prompt has no effect unless --guidance is above 1. Drop it, or raise that")
        return self

    def arguments(self) -> dict[str, Any]:
        return {theirs: value for ours, theirs in ARGUMENTS.items() if (value := getattr(self, ours)) is not None}


class GainInFidelity(PromptFidelity):
    """The check as it verifies a repair, which is judged by its gain and not by the level that it reaches."""

    default_limit = None
    must_gain = True


class SamplerOptions(Settings):
    schedule: Schedule = "quadratic"
    """The curve that the timesteps of the objects follow. The linear one is ordinary sampling."""
    strength: Annotated[float, Field(gt=0, le=1)] = 0.7
    """How far the denoising of the objects lags behind that of the background, up to 1. Above 0.7, backgrounds tend to
    stay noisy."""
    mask: Literal["dynamic", "fixed", "everywhere", "random"] = "dynamic"
    """Where denoising is slowed: on the objects, found at each step (dynamic) or by one ordinary run beforehand
    (fixed); or, as controls, everywhere or at a random place."""
    mask_threshold: Annotated[float, Field(gt=0)] = 1.0
    """A cell belongs to an object if it attends to it at least this many times as much as the average cell."""


class AsyncSampler(Repair, SamplerOptions):
    """Asynchronous denoising (AsynDM): denoises a prompt's objects more slowly than their background."""

    name = "async-sampler"
    implementation = "truing.vision.fidelity.sampling.repair:SamplerRepairImpl"
    needs = frozenset({Capability.DRAW})
    improves = ("prompt-fidelity",)

    mask_image: Source = None
    """A hand-drawn mask for every image, white on black, in place of one that attention finds."""

    @model_validator(mode="after")
    def _all_take_effect(self) -> Self:
        given = self.model_fields_set
        if self.schedule == "linear":
            self.refuse_idle(("strength", "mask", "mask_threshold", "mask_image"), "a --schedule that is not linear")
        if self.mask_image is not None and given & {"mask", "mask_threshold"}:
            raise ValueError("--mask-image takes the place of --mask and --mask-threshold. Give one or the other")
        if self.mask == "everywhere" and "mask_threshold" in given:
            raise ValueError("--mask-threshold has no effect with --mask everywhere. Drop it")
        return self


class SamplerFolder(SelfCheckingLoader):
    """A `sampler/` folder, which names its pipeline and holds no weights."""

    name = "sampler"
    implementation = "truing.vision.fidelity.sampling.artefact:read_sampler"
