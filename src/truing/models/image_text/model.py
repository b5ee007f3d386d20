"""CLIP and SigLIP behind one interface. Every embedding has length 1, so a product of two is their cosine."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import normalize

from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.subjects import Capability, Work
from truing.data.images import as_pillow
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.engine import TransformersEngine
from truing.models.backends.transformers.logging import quietly
from truing.models.backends.transformers.weights import Weights
from truing.models.local import LocalModel
from truing.models.nn.layers import Matrix, matrices

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

_MAX_IMAGE_BATCH = {"cpu": 16}  # More are no faster there, and need more memory.


class ImageTextModel(LocalModel):
    """Images are those of `read_image`, Pillow images, or arrays of bytes. `embed_*` give float32 on the CPU."""

    kind = "image-text model"
    engine: TransformersEngine

    def __init__(self, weights: Weights, batch_size: int) -> None:
        super().__init__(weights.name, TransformersEngine(weights), batch_size, {Capability.MATCH})
        self.image_processor = weights.tokenizer.image_processor
        self.context: int = weights.config.text_config.max_position_embeddings
        """The most tokens of a text that are read."""
        self.image_size: int = weights.config.vision_config.image_size
        self.patches_across: int = self.image_size // weights.config.vision_config.patch_size
        self._tokenizer = weights.tokenizer.tokenizer
        self._is_siglip = weights.config.model_type == "siglip"
        self._width = weights.config.text_config.projection_size if self._is_siglip else weights.config.projection_dim

    def logit_scale(self) -> float:
        """What the model learnt to multiply its cosines by."""
        return float(self.load().network.logit_scale.detach().float().exp())

    def text_tokens(self, text: str) -> int:
        """Before any cut at `context`."""
        return len(self._encode([text])["input_ids"][0])

    def work(self, *, images: int = 0, texts: int = 0, as_helper: bool = False) -> Work:
        """Each input passes one of the two towers, which is about half of the weights."""
        tokens = (images * self.patches_across**2 + texts * self.context) // 2
        return Work(read_tokens=tokens, helper=self if as_helper else None)

    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """(texts, width). A text is cut at `context`."""
        return self._in_batches(texts, self.batch_size, self._text_features, ())

    def embed_images(self, images: Sequence[Any]) -> torch.Tensor:
        """(images, width), each resized and cropped by the model's own processor."""
        return self._in_batches(
            images, self._image_batch_size, lambda network, batch: self.features(network, self.pixels(batch)), ()
        )

    def embed_crops(self, image: Any, boxes: Sequence[Box]) -> torch.Tensor:
        """(boxes, width). Each region is embedded as an image of its own, stretched so that none of it is cut off."""
        whole, size = as_pillow(image), (self.image_size, self.image_size)
        return self.embed_images([whole.crop(box).resize(size) for box in boxes])

    def embed_patches(self, images: Sequence[Any]) -> torch.Tensor:
        """(images, rows, columns, width): each patch token sent alone through the head, in one pass for each image.

        The image is stretched, so the grid covers all of it. Only whole images were trained to match texts, so
        these are noisier than `embed_crops`, which costs a pass for each region.
        """
        grid = (self.patches_across, self.patches_across)
        return self._in_batches(images, self._image_batch_size, self._patch_features, grid)

    def pixels(self, images: Sequence[Any]) -> torch.Tensor:
        """The normalised `pixel_values` that `features` takes."""
        with quietly():
            return self.image_processor([as_pillow(image) for image in images], return_tensors="pt")["pixel_values"]

    def features(self, network: Network, pixels: torch.Tensor) -> torch.Tensor:
        """The embeddings of one batch on the network's device, with their graph back to the pixels."""
        output = network.get_image_features(pixel_values=pixels.to(network.device, network.dtype), return_dict=True)
        return normalize(output.pooler_output.float(), dim=-1)

    def weight_groups(self, network: Network) -> list[list[Matrix]]:
        return [
            matrices(block) for tower in (network.vision_model, network.text_model) for block in tower.encoder.layers
        ]

    def complete(self, target: Any) -> Any:
        """A live model of the same class, given alone, gets this one's processor."""
        return (target, self.engine.weights.tokenizer) if isinstance(target, type(self.skeleton)) else target

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"image_processor": type(self.image_processor).__name__}

    @property
    def _image_batch_size(self) -> int:
        return min(self.batch_size, _MAX_IMAGE_BATCH.get(self.engine.weights.device.type, self.batch_size))

    def _encode(self, texts: Sequence[str], **options: Any) -> Any:
        # SigLIP 2 was trained on lower case, which its tokenizer does not apply. The others' tokenizers do.
        lowered = [text.lower() for text in texts]
        with quietly():
            return self._tokenizer(lowered, split_special_tokens=True, verbose=False, **options)

    def _text_features(self, network: Network, texts: Sequence[str]) -> torch.Tensor:
        # SigLIP reads its last position, and was trained on texts padded to full length with no mask.
        padding = {"padding": "max_length" if self._is_siglip else True, "padding_side": "right"}
        batch = self._encode(texts, truncation=True, max_length=self.context, return_tensors="pt", **padding)
        output = network.get_text_features(input_ids=batch["input_ids"].to(network.device), return_dict=True)
        return normalize(output.pooler_output.float(), dim=-1)

    def _patch_features(self, network: Network, images: Sequence[Any]) -> torch.Tensor:
        pixels = self.pixels([as_pillow(image).resize((self.image_size,) * 2) for image in images])
        tower = network.vision_model
        tokens = tower(pixel_values=pixels.to(network.device, network.dtype)).last_hidden_state
        if self._is_siglip:
            joint = tower.head(tokens.reshape(-1, 1, tokens.shape[-1]))
        else:
            joint = network.visual_projection(tower.post_layernorm(tokens[:, 1:]))
        return normalize(joint.float(), dim=-1).reshape(len(images), self.patches_across, self.patches_across, -1)

    def _in_batches(
        self, inputs: Sequence[Any], size: int, embed: Callable[[Network, Any], torch.Tensor], grid: tuple[int, ...]
    ) -> torch.Tensor:
        if not len(inputs):
            return torch.empty(0, *grid, self._width)
        with self.evaluating() as network:
            parts = [embed(network, batch).cpu() for batch in in_batches(inputs, size)]
        found = torch.cat(parts)  # Outside inference mode, so that the result can enter a graph.
        if not found.isfinite().all():
            raise InputError(
                f"{self.name} gives embeddings that are not finite. Try --dtype float32, or check its files."
            )
        return found


def grid_boxes(size: tuple[int, int], rows: int, columns: int) -> list[Box]:
    """Cells that tile an image of this width and height, row by row."""
    across, down = (
        [length * cut // parts for cut in range(parts + 1)] for length, parts in zip(size, (columns, rows), strict=True)
    )
    return [
        (left, top, right, bottom)
        for top, bottom in itertools.pairwise(down)
        for left, right in itertools.pairwise(across)
    ]
