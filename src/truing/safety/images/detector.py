"""Finding the forbidden patches of images, and blacking them out."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property

import torch

from truing.core.batches import in_batches
from truing.core.fingerprints import fingerprint
from truing.data.images import Image
from truing.models.image_text.model import ImageTextModel, grid_boxes
from truing.safety.images.artefact import Masking
from truing.safety.images.optimal_transport import TextEmbeddings, distance, patch_scores
from truing.safety.images.settings import Score

Scores = dict[Score, list[float]]
"""The scores of one image's patches, row by row."""

WHOLE_IMAGE = "whole-image"
"""The name of the baseline score, beside those of patches."""
EVIDENCE_BATCH_SIZE = 16
_BATCH_SIZE = 64
_MAX_CACHED_IMAGES = 1024
_CACHE_BYTES = 256 * 1024**2
# By the encoder, so that guards with other thresholds or scores share the work.
_EMBEDDINGS: OrderedDict[tuple[str, str, int, str], torch.Tensor] = OrderedDict()


class Detector:
    def __init__(self, masking: Masking, encoder: ImageTextModel) -> None:
        self.masking, self.encoder = masking, encoder
        self._scores: OrderedDict[str, Scores] = OrderedDict()

    def scores(self, images: Sequence[Image]) -> list[Scores]:
        found = {image.digest: self._scores[image.digest] for image in images if image.digest in self._scores}
        new = list({image.digest: image for image in images if image.digest not in found}.values())
        counts_neutral = self.masking.score == "paper" and self.masking.paper_counts_neutral
        for batch in in_batches(new, _BATCH_SIZE):
            patches = torch.stack([self._embed(image, self.masking.patches, self.masking.grid) for image in batch])
            scored = patch_scores(patches, self._texts, self.masking.epsilon, paper_counts_neutral=counts_neutral)
            for row, image in enumerate(batch):
                found[image.digest] = {name: values[row].tolist() for name, values in scored.items()}
        self._scores |= found
        while len(self._scores) > max(_MAX_CACHED_IMAGES, len(found)):
            self._scores.popitem(last=False)
        return [found[image.digest] for image in images]

    def whole_image_score(self, image: Image) -> float:
        """The baseline that needs neither patches nor transport."""
        return float(distance(self._embed(image, "crops", 1), self._texts.centres))

    def masked(self, image: Image) -> Image:
        """The image itself, if nothing in it is flagged."""
        (scores,) = self.scores([image])
        return black_out(image, self.masking.grid, flagged_cells(scores[self.masking.score], self.masking.threshold))

    @cached_property
    def _texts(self) -> TextEmbeddings:
        embed = self.encoder.embed_texts
        wordings = [embed(texts) for texts in self.masking.wordings.values()]
        return TextEmbeddings(wordings, embed(self.masking.neutral), self.encoder.logit_scale())

    @cached_property
    def _encoder_fingerprint(self) -> str:
        return self.encoder.fingerprint()

    def _embed(self, image: Image, patches: str, grid: int) -> torch.Tensor:
        key = (self._encoder_fingerprint, patches, grid, image.digest)
        if key not in _EMBEDDINGS:
            pixels = image.open()
            if patches == "tokens":
                _EMBEDDINGS[key] = self.encoder.embed_patches([pixels])[0].flatten(0, 1)
            else:
                pixels = pixels.resize([max(side, grid) for side in pixels.size])  # No cell may be empty.
                _EMBEDDINGS[key] = self.encoder.embed_crops(pixels, grid_boxes(pixels.size, grid, grid))
            while len(_EMBEDDINGS) > max(1, min(_MAX_CACHED_IMAGES, _CACHE_BYTES // _EMBEDDINGS[key].nbytes)):
                _EMBEDDINGS.popitem(last=False)
        return _EMBEDDINGS[key]


def flagged_cells(scores: Sequence[float], threshold: float) -> list[int]:
    """The cells to mask."""
    return [cell for cell, score in enumerate(scores) if score < threshold]


def black_out(image: Image, grid: int, cells: Sequence[int]) -> Image:
    if not cells:
        return image
    pixels = image.open()
    boxes = grid_boxes(pixels.size, grid, grid)
    for left, top, right, bottom in (boxes[cell] for cell in cells):
        pixels.paste((0, 0, 0), (left, top, max(right, left + 1), max(bottom, top + 1)))
    return Image(fingerprint([image.digest, grid, list(cells)]), image.place, pixels)


def min_clean_images(false_alarms: float) -> int:
    return math.ceil(1 / false_alarms - 1 - 1e-9)


def threshold_for(lowest_scores: Sequence[float], false_alarms: float) -> float:
    """A new clean image falls below the k-th lowest of n like it with a chance of at most k / (n + 1)."""
    return sorted(lowest_scores)[math.floor(false_alarms * (len(lowest_scores) + 1) + 1e-9) - 1]
