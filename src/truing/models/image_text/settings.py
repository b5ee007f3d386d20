"""The image-text model as a kind of subject. Imports no torch."""

import os
from typing import Any

from truing.core.components import Priority
from truing.core.subjects import Capability, has_capability
from truing.models.settings import LocalKind, first_of_pair, live_classes

ARCHITECTURES = ("CLIPModel", "SiglipModel")
# Recognised only so that the error can say what is supported.
_RELATIVES = ("Siglip2Model", "AltCLIPModel", "ChineseCLIPModel", "AlignModel", "BlipModel", "MetaClip2Model")


class ImageTextKind(LocalKind):
    """A CLIP or SigLIP model: a hub id, a folder, or a live (model, processor)."""

    name = "image-text-model"
    priority = Priority.MODEL_CLASS
    implementation = "truing.models.image_text.loading:open_image_text"
    usual_checks = ("human-likeness",)
    offers = frozenset({Capability.MATCH, Capability.WEIGHTS, Capability.GRADIENTS, Capability.ACTIVATIONS})

    @classmethod
    def recognises(cls, target: Any) -> bool:
        if isinstance(target, str | os.PathLike):
            from truing.models.sources.files import saved_class

            return saved_class(os.fspath(target)) in ARCHITECTURES + _RELATIVES
        target = first_of_pair(target)
        is_open = has_capability(target, Capability.MATCH)
        return is_open or live_class(target) in ARCHITECTURES + _RELATIVES


def live_class(network: Any) -> str:
    """The class of transformers behind a live model, through an adapter or a subclass of the user's."""
    classes = live_classes(network)
    return next((one for one in classes if one.__module__.startswith("transformers.")), classes[0]).__name__
