"""Object masks: from the UNet's cross-attention to the objects' tokens, or given by the user."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truing.core.errors import InputError
from truing.core.files import user_path
from truing.data.images import is_pillow, read_image
from truing.vision.fidelity.objects import find_objects, tokens_of
from truing.vision.fidelity.sampling.unets import CrossAttention

Words = Sequence[tuple[Sequence[int], float]]
"""For each object of one image, the positions of its tokens and its strength."""


def words_of(pipeline: Any, prompt: str, given: Any, strength: float) -> Words:
    """`given` is None, a name, names, or a strength by name. A picked object beyond the context is left out."""
    tokenizer = pipeline.tokenizer
    prompt = pipeline.maybe_convert_prompt(prompt, tokenizer)  # A learnt concept may stand for several tokens.
    names = None if given is None else [given] if isinstance(given, str) else list(given)
    strengths = list(given.values()) if isinstance(given, Mapping) else []
    if not all(isinstance(name, str) for name in names or ()):
        raise InputError(f"The objects {given!r:.80} are not words. Give a list of them, or a strength for each.")
    if not all(isinstance(one, int | float) and 0 <= one <= 1 for one in strengths):
        raise InputError(f"The strengths in {given!r:.80} must lie between 0 and 1.")
    named_objects = find_objects(prompt, names)
    tokens = tokens_of(tokenizer, prompt, named_objects, required=names is not None)
    return [
        (own, float(one)) for own, one in zip(tokens, strengths or [strength] * len(named_objects), strict=True) if own
    ]


def read_mask(source: Any, place: str = "the mask") -> Tensor:
    """True where the objects are: the white of a picture, or the true cells of an array of rows and columns."""
    if isinstance(source, np.ndarray | Tensor):
        if source.ndim != 2 or not min(source.shape):
            raise InputError(f"A mask has rows and columns, and this one has the shape {tuple(source.shape)}.")
        return torch.as_tensor(source.copy() if isinstance(source, np.ndarray) else source).cpu() > 0.5
    if isinstance(source, str | os.PathLike):
        source, place = user_path(source), os.fspath(source)
    elif not is_pillow(source):
        raise InputError(f"A {type(source).__name__} is no mask. Give a picture, its path, or an array.")
    mask = torch.from_numpy(np.asarray(read_image(source, place).open("L")) > 127)
    if mask.all() or not mask.any():
        tone = "light" if mask.all() else "dark"
        raise InputError(f"{place} is {tone} all over, and marks nothing. Paint the objects white, on opaque black.")
    return mask


class GivenMask:
    """One map of strengths for each image, of any size, which holds from the first step to the last."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self._maps = maps

    def first(self, latents: Tensor) -> Tensor:
        # By the largest value under each cell, so that a thin stroke does not vanish.
        fitted = [nn.functional.adaptive_max_pool2d(one[None].float(), latents.shape[-2:]) for one in self._maps]
        return torch.cat(fitted).to(latents.device)

    def refreshed(self, strengths: Tensor) -> Tensor:
        return strengths


class AttentionMask:
    """The cells that attend to an object more than the image does on average. At first, the whole image."""

    def __init__(self, attention: CrossAttention, words: Sequence[Words], threshold: float) -> None:
        self._attention = attention
        self._words = words
        self._threshold = threshold
        self._weights: Tensor | None = None

    def first(self, latents: Tensor) -> Tensor:
        self._size = latents.shape[-2:]
        most = max(1, *map(len, self._words))
        rows = [[strength for _, strength in row] + [0.0] * (most - len(row)) for row in self._words]
        self._strengths = torch.tensor(rows, dtype=torch.float32, device=latents.device)[:, :, None]
        return self._strengths.amax(1, keepdim=True).expand(-1, *self._size)

    def refreshed(self, strengths: Tensor) -> Tensor:
        return self._strengths_by(self._attention.pop_mean())

    def _strengths_by(self, attention: Tensor) -> Tensor:
        if self._weights is None:
            weights = torch.zeros(*self._strengths.shape[:2], attention.shape[1])
            for image, row in enumerate(self._words):
                for index, (tokens, _) in enumerate(row):
                    weights[image, index, list(tokens)] = 1 / len(tokens)
            self._weights = weights.to(attention.device)
        maps = self._weights @ attention
        cells = ((maps >= self._threshold * maps.mean(-1, keepdim=True)) * self._strengths).amax(1)
        stride, (height, width) = self._attention.stride, self._size
        grid = cells.unflatten(1, (math.ceil(height / stride), math.ceil(width / stride)))
        return grid.repeat_interleave(stride, 1).repeat_interleave(stride, 2)[:, :height, :width]


class FixedMask(AttentionMask):
    """Runs ordinary sampling, and finds the objects from the attention of all its steps."""

    def first(self, latents: Tensor) -> Tensor:
        self._total: Tensor | float = 0.0
        return torch.zeros_like(super().first(latents))

    def refreshed(self, strengths: Tensor) -> Tensor:
        self._total = self._total + self._attention.pop_mean()
        return strengths

    def found(self) -> GivenMask:
        return GivenMask(list(self._strengths_by(torch.as_tensor(self._total))))


class RandomMask(AttentionMask):
    """A control: the attention mask, with its area and outline, rolled to a random place for each image."""

    def __init__(self, attention: CrossAttention, words: Sequence[Words], threshold: float, seeds: list[int]) -> None:
        super().__init__(attention, words, threshold)
        self._shares = [np.random.default_rng(seed).uniform(0.25, 0.75, 2) for seed in seeds]

    def refreshed(self, strengths: Tensor) -> Tensor:
        maps = zip(super().refreshed(strengths), self._shares, strict=True)
        return torch.stack([one.roll((share * one.shape).round().astype(int).tolist(), (0, 1)) for one, share in maps])
