"""From what the user named to an `ImageTextModel`."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoImageProcessor, AutoModel, AutoProcessor, PreTrainedTokenizerFast, SiglipProcessor

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.wording import flag, listed
from truing.models.backends.transformers.logging import loading
from truing.models.backends.transformers.weights import LiveWeights, StoredWeights
from truing.models.image_text.model import ImageTextModel
from truing.models.image_text.settings import ARCHITECTURES, ImageTextKind, live_class
from truing.models.nn.hooks import attached
from truing.models.sources.files import find_model


class StoredImageText(StoredWeights):
    """Its `tokenizer` is the whole processor, so that both halves are saved with the weights."""

    def _auto_class(self) -> Any:
        _require_supported((self.config.architectures or [self.config.model_type])[0], self._full.name)
        return AutoModel

    def _load_tokenizer(self) -> Any:
        source = self._source if any(self._source.folder.glob("*processor_config.json")) else self._full
        missing = f"{source.name} has no whole processor. Save it there too, with processor.save_pretrained."
        if not any(source.folder.glob("*processor_config.json")):
            raise InputError(missing)
        with loading(source.name, "processor"):
            processor = self._processor_in(source.folder)
        # Without its files, transformers builds a tokenizer that knows only its special tokens.
        if not _is_whole(processor) or len(processor.tokenizer) <= len(processor.tokenizer.all_special_ids) + 1:
            raise InputError(missing)
        return processor

    def _processor_in(self, folder: Path) -> Any:
        if self.config.model_type != "siglip" or not (folder / "tokenizer.json").exists():
            return AutoProcessor.from_pretrained(folder, **self._options)
        # SigLIP's own tokenizer class needs protobuf, and this file holds the same rules.
        images = AutoImageProcessor.from_pretrained(folder, **self._options)
        return SiglipProcessor(images, PreTrainedTokenizerFast.from_pretrained(folder))


class LiveImageText(LiveWeights):
    def _require_kind(self) -> None:
        _require_supported(live_class(self._network), "This model")
        if not _is_whole(self.tokenizer):
            raise InputError("A live image-text model needs its processor. Pass (model, processor).")

    def _preprocessing(self) -> Any:
        return [
            self.tokenizer.tokenizer.get_vocab(),
            self.tokenizer.image_processor.to_json_string(),
            attached(self._network),
        ]


def open_image_text(settings: ImageTextKind, target: Any) -> ImageTextModel:
    if isinstance(target, str | os.PathLike):
        source = find_model(os.fspath(target), with_code=settings.trust_remote_code)
        return ImageTextModel(StoredImageText(source, settings), settings.batch_size)
    settings.refuse_moving()
    network, processor = target if isinstance(target, tuple) else (target, None)
    return ImageTextModel(LiveImageText(network, processor), settings.batch_size)


def open_encoder(scope: Scope, option: str, target: Any) -> ImageTextModel:
    """The helper model that an option names, as part of the run's identity. Release it after use."""
    helper = scope.open(option, target)
    if not isinstance(helper, ImageTextModel):
        fix = "Give a CLIP or SigLIP model, such as google/siglip-base-patch16-224."
        raise InputError(f"{flag(option)}: {helper.name} is no image-text model. {fix}")
    return helper


def _is_whole(processor: Any) -> bool:
    return hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")


def _require_supported(architecture: str, name: str) -> None:
    if architecture not in ARCHITECTURES:
        raise InputError(f"{name} is a {architecture}, which is not supported. Give a {listed(ARCHITECTURES, ' or ')}.")
