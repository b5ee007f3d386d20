"""What the language side is given for an image. The vision tower is slow, so each image passes through it once."""

from collections import OrderedDict
from typing import Any
from weakref import WeakKeyDictionary

import torch

from truing.core import progress
from truing.core.errors import InputError, first_line
from truing.core.extras import require
from truing.core.fingerprints import fingerprint
from truing.data.images import Image
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.logging import quietly
from truing.models.backends.transformers.weights import tensors_fingerprint
from truing.models.nn.layers import without_dropout

_CACHE_BYTES = 1024**3
# By the tower's weights, so that a model and its pruned or repaired copies share the work.
_FEATURES: OrderedDict[tuple[str, str, str], torch.Tensor] = OrderedDict()


def require_pillow(name: str) -> None:
    require("PIL", f"{name} reads images, which")


class ImageReader:
    def __init__(self, processor: Any, *, splitting: bool) -> None:
        self.processor = processor
        self.image_token: int = processor.image_token_id
        can_split = getattr(processor.image_processor, "do_image_splitting", False)
        self._options = {"do_image_splitting": False} if can_split and not splitting else {}
        self.fingerprint = fingerprint([processor.image_processor.to_json_string(), self._options])
        self._layouts: dict[str, list[int]] = {}
        self._towers: WeakKeyDictionary[Network, str] = WeakKeyDictionary()

    def layout(self, image: Image) -> list[int]:
        """The tokens that an image takes: its placeholders, and any marks around its tiles."""
        if image.digest not in self._layouts:
            self._layouts[image.digest] = self._processed(image)["input_ids"][0].tolist()
        return self._layouts[image.digest]

    def features(self, image: Image, network: Network) -> torch.Tensor:
        """One vector for each placeholder. They carry no gradient: the vision side is never trained."""
        if network not in self._towers:
            self._towers[network] = _tower_fingerprint(network)
        key = (self._towers[network], self.fingerprint, image.digest)
        if key not in _FEATURES:
            features = self._computed(image, network)
            held = sum(stored.nbytes for stored in _FEATURES.values())
            while _FEATURES and held + features.nbytes > _CACHE_BYTES:
                held -= _FEATURES.popitem(last=False)[1].nbytes
            _FEATURES[key] = features
        _FEATURES.move_to_end(key)
        return _FEATURES[key]

    def _computed(self, image: Image, network: Network) -> torch.Tensor:
        inputs = self._processed(image).to(network.device, dtype=network.dtype)
        pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel_", "image_"))}
        with progress.task("reading an image", 1, logged=False), without_dropout(network), torch.no_grad():
            features = torch.cat(list(network.get_image_features(**pixels, return_dict=True).pooler_output)).cpu()
        if len(features) != (places := self.layout(image).count(self.image_token)):
            raise InputError(
                f"The processor gives {image.place} {places} tokens, and the model gives it {len(features)}. "
                "Save the model with its own processor."
            )
        return features

    def _processed(self, image: Image) -> Any:
        pixels, placeholder = image.open(), self.processor.image_token
        options = {"add_special_tokens": False, "return_tensors": "pt", **self._options}
        try:
            with quietly():
                return self.processor(text=placeholder, images=[pixels], **options)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"The model's processor cannot read {image.place} ({first_line(error)}). "
                "Give another image, or save the model with a whole processor."
            ) from None


def _tower_fingerprint(network: Network) -> str:
    language = {*network.get_decoder().parameters(), *network.get_output_embeddings().parameters()}
    tower = {name: weight for name, weight in network.named_parameters() if weight not in language}
    return fingerprint([tensors_fingerprint(tower), getattr(network.config, "vision_feature_layer", None)])
