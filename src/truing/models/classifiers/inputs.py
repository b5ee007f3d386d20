"""From texts, images and arrays to a network's logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from truing.data.images import Image
from truing.data.labelled import Input
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.weights import Weights
from truing.models.classifiers import probabilities

_MAX_STATED_CONTEXT = 1_000_000  # A tokenizer that knows no limit states an absurd one.
_RESERVED_POSITIONS = 2  # RoBERTa's positions start after its padding index.


class Feed:
    """Preprocessing for a plain module: each input goes through the user's transform, or as it is."""

    max_batch_size: int | None = None

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._ends_in_sigmoid: bool | None = None

    def why_not(self, given: Input) -> str | None:
        """What keeps the model from reading such an input, and the fix."""
        if isinstance(given, str | tuple) and self._weights.tokenizer is None:
            return "a plain module cannot read text. Pass (module, transform), where transform makes a text a tensor"
        return None

    def is_like(self, other: "Feed") -> bool:
        """Whether the other's network can take this one's batches."""
        mine, theirs = self._weights, other._weights
        words: list[Any] = [getattr(weights.tokenizer, "get_vocab", dict)() for weights in (mine, theirs)]
        return mine.device == theirs.device and words[0] == words[1]

    def logits(self, network: Network, inputs: Sequence[Input]) -> torch.Tensor:
        return self.from_tensor(network, torch.stack([self.tensor(network, given) for given in inputs]))

    def from_tensor(self, network: Network, batch: torch.Tensor) -> torch.Tensor:
        scores = self._outputs(network, batch)
        if scores.shape[1] > 1:
            return probabilities.before_softmax(scores) if probabilities.are_distributions(scores) else scores
        if self._ends_in_sigmoid is None:
            self._ends_in_sigmoid = probabilities.ends_in_sigmoid(lambda: self._outputs(network, batch))
        return probabilities.before_sigmoid(scores) if self._ends_in_sigmoid else scores

    def tensor(self, network: Network, given: Input) -> torch.Tensor:
        transform, value = self._weights.tokenizer, torch.tensor(given) if isinstance(given, np.ndarray) else given
        if isinstance(value, Image):
            channels = next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
            image = value.open({1: "L", 3: "RGB"}.get(channels or 0))
            if transform is not None:
                return torch.as_tensor(transform(image))
            return torch.tensor(np.atleast_3d(image)).permute(2, 0, 1) / 255
        return torch.as_tensor(value if transform is None else transform(value))

    def _outputs(self, network: Network, batch: torch.Tensor) -> torch.Tensor:
        output = network(self._to_device(batch, network))
        output = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
        scores = output[0] if isinstance(output, tuple | list) else output
        return scores.reshape(len(batch), -1)

    def _to_device(self, batch: torch.Tensor, network: Network) -> torch.Tensor:
        tables = (nn.Embedding, nn.EmbeddingBag)
        are_ids = not batch.is_floating_point() and any(isinstance(layer, tables) for layer in network.modules())
        return batch.to(self._weights.device, torch.long if are_ids else _precision(network))


class TextFeed(Feed):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        config, stated = weights.config.get_text_config(), weights.tokenizer.model_max_length
        positions = getattr(config, "max_position_embeddings", None) or 0
        if stated >= _MAX_STATED_CONTEXT and positions > _RESERVED_POSITIONS:
            stated = positions - _RESERVED_POSITIONS
        self.context = min(stated, positions if positions > 0 else stated, _MAX_STATED_CONTEXT)
        # A decoder finds a row's last token by the padding id in its configuration.
        padding = weights.tokenizer.pad_token_id
        if padding is None or padding != getattr(config, "pad_token_id", None):
            self.max_batch_size = 1

    def why_not(self, given: Input) -> str | None:
        return None if isinstance(given, str | tuple) else "the model reads text. Give a column called text"

    def encode(self, inputs: Sequence[Input], **options: Any) -> Any:
        return self._weights.tokenizer(list(inputs), split_special_tokens=True, verbose=False, **options)

    def logits(self, network: Network, inputs: Sequence[Input]) -> torch.Tensor:
        padding = {"padding": len(inputs) > 1, "padding_side": "right"}
        batch = self.encode(inputs, truncation=True, max_length=self.context, return_tensors="pt", **padding)
        return network(**batch.to(self._weights.device)).logits


class ImageFeed(Feed):
    """Images and arrays of bytes go through the model's processor. Any other array holds ready pixel values."""

    def why_not(self, given: Input) -> str | None:
        if isinstance(given, str | tuple):
            return "the model reads images. Give their paths in a column called image, or a folder for each class"
        if _is_raw(given) and self._weights.tokenizer is None:
            return "the model has no image processor. Save one beside it, or pass (model, processor)"
        return None

    @property
    def processor(self) -> Any:
        return self._weights.tokenizer

    def from_tensor(self, network: Network, batch: torch.Tensor) -> torch.Tensor:
        return network(pixel_values=batch.to(self._weights.device, _precision(network))).logits

    def tensor(self, network: Network, given: Any) -> torch.Tensor:
        if not _is_raw(given):
            return torch.tensor(given)
        is_grey = getattr(self._weights.config, "num_channels", 3) == 1
        pixels = np.atleast_3d(given.open("L" if is_grey else "RGB") if isinstance(given, Image) else given)
        if not isinstance(given, Image) and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
            pixels = pixels.transpose(1, 2, 0)
        pixels = pixels if is_grey or pixels.shape[2] > 1 else pixels.repeat(3, axis=2)
        prepared = self._weights.tokenizer(pixels.copy(), input_data_format="channels_last", return_tensors="pt")
        return prepared["pixel_values"][0]


def _precision(network: Network) -> torch.dtype:
    """The network's own, since a copy that is being trained or saved may be finer than the one that is measured."""
    return next(weight.dtype for weight in network.parameters() if weight.is_floating_point())


def _is_raw(given: Input) -> bool:
    return isinstance(given, Image) or getattr(given, "dtype", None) == np.uint8
