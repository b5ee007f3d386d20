"""A vision-language model as a subject. Whatever runs on a language model runs on its language side."""

from contextlib import AbstractContextManager
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor

from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint
from truing.core.subjects import Capability
from truing.models.backends.transformers.engine import CausalEngine
from truing.models.backends.transformers.logging import loading
from truing.models.backends.transformers.weights import StoredWeights, Weights
from truing.models.language.model import LanguageModel
from truing.models.vision_language.features import ImageReader, require_pillow
from truing.models.vision_language.tokenization import ImageEncoder

# In these an image is a run of embeddings like any other, with plain positions and causal attention.
MODEL_TYPES = ("idefics3", "llava")


class VisionLanguageWeights(StoredWeights):
    def _auto_class(self) -> Any:
        return AutoModelForImageTextToText

    def _load_tokenizer(self) -> Any:
        require_pillow(self._source.name)
        source = self._source if any(self._source.folder.glob("*processor_config.json")) else self._full
        with loading(source.name, "processor"):
            code = self._settings.trust_remote_code
            self.processor = AutoProcessor.from_pretrained(source.folder, trust_remote_code=code)
        if not hasattr(self.processor, "image_processor"):
            raise InputError(f"{source.name} has no processor. Save it there too, with processor.save_pretrained.")
        return self.processor.tokenizer


class VisionLanguageModel(LanguageModel):
    encoder: ImageEncoder

    def __init__(self, weights: Weights, batch_size: int, *, splitting: bool) -> None:
        super().__init__(weights.name, CausalEngine(weights), batch_size)
        self.capabilities |= {Capability.IMAGES}
        self.images = ImageReader(weights.processor, splitting=splitting)
        self.encoder = ImageEncoder(self.images, weights.config, weights.name)

    def __repr__(self) -> str:
        return f"<vision-language model {self.name}>"

    def _hooks(self) -> AbstractContextManager[object]:
        return self.encoder.soft_tokens.read_by(self.network)

    def fingerprint(self) -> str:
        return fingerprint([super().fingerprint(), self.images.fingerprint])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"image_processor": type(self.images.processor.image_processor).__name__}
