"""A classifier or an image-text model as an observer that chooses one of the 16 classes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from truing.core.errors import InputError, NotApplicable, first_line
from truing.core.evidence import Row
from truing.core.subjects import Work
from truing.core.wording import count, some
from truing.data.images import Image
from truing.models.backends.protocols import Network
from truing.models.classifiers.inputs import ImageFeed
from truing.models.classifiers.model import Classifier
from truing.models.image_text.model import ImageTextModel
from truing.vision.likeness.benchmark import CLASSES, IMAGENET_CLASSES, IMAGENET_OUTPUTS
from truing.vision.likeness.class_prompts import ClassPrompts

Change = Callable[[torch.Tensor], torch.Tensor]

_MAX_BATCH_SIZE = 32
_PROBE_SIDE = 224


class Observer:
    """The model sees the whole image, where its processor would cut off a border."""

    def __init__(self, model: Any, prompts: ClassPrompts, example: Image) -> None:
        self.model, self._prompts = model, prompts
        if isinstance(model, ImageTextModel):
            if long := [text for text in prompts.texts if model.text_tokens(text) > model.context]:
                raise InputError(f"{long[0]!r:.100} is over {model.name}'s {model.context} tokens. Shorten it.")
            self._processor, self._members = model.image_processor, prompts.members
            return
        prompts.refuse_for(model.name)
        if not isinstance(model, Classifier) or model.modality == "text":
            raise NotApplicable(f"{model.name} reads text. Give an ImageNet classifier, or CLIP or SigLIP.")
        self._processor = model.feed.processor if isinstance(model.feed, ImageFeed) else None
        if model.modality and self._processor is None:
            raise InputError(f"{model.name} has no image processor. Save one beside it, or pass (model, processor).")
        self._members = _members(model, example)

    def work(self, images: int) -> Work:
        if isinstance(self.model, ImageTextModel):
            return self.model.work(images=images, texts=len(self._prompts.texts))
        return Work(read_tokens=images * self.model.tokens(None))

    @property
    def batch_size(self) -> int:
        return min(self.model.batch_size, _MAX_BATCH_SIZE)

    def answers(self, images: Sequence[Image], change: Change | None = None) -> list[Row]:
        """For each image its answer, or why it has none. `change` is applied to the pixels first."""
        rows: list[Row] = [{} for _ in images]
        pixels = {}
        for index, image in enumerate(images):
            try:
                pixels[index] = self.pixels(image)
            except InputError as error:
                rows[index] = {"unscored": str(error).rstrip(".")}
        self.prepare()
        with self.model.evaluating() as network:
            for shape in {one.shape for one in pixels.values()}:
                alike = [index for index, one in pixels.items() if one.shape == shape]
                scores = self.scores(network, torch.stack([pixels[index] for index in alike]), change).cpu()
                for index, row in zip(alike, scores, strict=True):
                    is_sound = bool(row.max().isfinite())
                    answer = {"answer": CLASSES[int(row.argmax())]}
                    rows[index] = answer if is_sound else {"unscored": "the model's output is not finite"}
        return rows

    def prepare(self) -> None:
        """Does what must not happen in inference mode or under autocast."""
        if isinstance(self.model, ImageTextModel):
            _ = self._class_vectors

    def pixels(self, image: Image) -> torch.Tensor:
        if self._processor is None:
            return self.model.feed.tensor(self.model.skeleton, _in_colour(image)).float()
        from PIL import Image as Pillow

        size, black, colours = self._preparation
        shown = np.array(image.open().resize(size, Pillow.Resampling.BICUBIC))
        return (black + torch.from_numpy(shown) / 255 @ colours).permute(2, 0, 1)

    def scores(self, network: Network, pixels: torch.Tensor, change: Change | None = None) -> torch.Tensor:
        """(images, 16): the logarithm of the mean probability of each class's outputs, up to a constant."""
        pixels = pixels.to(next(network.parameters()).device)
        pixels = change(pixels) if change else pixels
        if isinstance(self.model, ImageTextModel):
            features = self.model.features(network, pixels)
            logits = (features[:, None] * self._class_vectors.to(features.device)).sum(-1)
        else:
            logits = self._classified(network, pixels)
        return torch.stack([logits[:, outputs].logsumexp(1) - np.log(len(outputs)) for outputs in self._members], 1)

    def _classified(self, network: Network, pixels: torch.Tensor) -> torch.Tensor:
        if self.model.modality and pixels.ndim == 4:  # Convolutions are a quarter faster in this order.
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        try:
            return self.model.feed.from_tensor(network, pixels).float()
        except (RuntimeError, ValueError) as error:
            if "out of memory" in str(error):
                raise
            fix = "Pass (module, transform), where transform makes a Pillow image the tensor that it takes."
            raise InputError(f"{self.model.name} cannot read these images: {first_line(error)}. {fix}") from error

    @cached_property
    def _class_vectors(self) -> torch.Tensor:
        vectors = self.model.embed_texts(self._prompts.texts).unflatten(0, (len(self._prompts.names), -1))
        return self.model.logit_scale() * torch.nn.functional.normalize(vectors.mean(1), dim=-1)

    @cached_property
    def _preparation(self) -> tuple[tuple[int, int], torch.Tensor, torch.Tensor]:
        """The input's size, and the processor's affine map of colours, read off four plain images."""
        from PIL import Image as Pillow

        is_grey = getattr(self.model.skeleton.config, "num_channels", 3) == 1
        plain = [Pillow.new("RGB", (_PROBE_SIDE,) * 2, colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
        probes = self._processor([one.convert("L") if is_grey else one for one in plain], return_tensors="pt")
        height, width = probes["pixel_values"].shape[2:]
        centres = probes["pixel_values"][:, :, height // 2, width // 2].float()
        return (width, height), centres[0], centres[1:] - centres[0]


def _in_colour(image: Image) -> Image:
    """Some stimuli are stored with one channel, which a plain module would be given as it is."""
    return replace(image, source=image.open())


def _members(model: Classifier, example: Image) -> list[list[int]]:
    """The outputs that stand for each of the 16 classes."""
    names = [name.strip().lower() for name in model.classes]
    outputs = model.class_count(_in_colour(example))
    if outputs in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):  # TensorFlow's models begin with a background class.
        return [[output + outputs - IMAGENET_CLASSES for output in own] for own in IMAGENET_OUTPUTS]
    if missing := [name for name in CLASSES if name not in names]:
        raise NotApplicable(
            f"{model.name} has {count(outputs, 'class', 'classes')}, and none called {some(missing, 3)}. "
            "Give an ImageNet-1k classifier, or name the 16 classes among its outputs with --classes."
        )
    return [[index for index, given in enumerate(names) if given == name] for name in CLASSES]
