"""The filters of Wolff et al. (2026). Each is linear and keeps the mean, so it may follow a model's normalisation.

Widths and frequencies are those of a 224-pixel image, and scale with the shorter side of any other.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.nn import functional

from truing import compat
from truing.core.errors import InputError
from truing.core.fingerprints import fingerprint

SIDE = 224
QUADRANT = SIDE // 2
_COLOURS = 3
Form = Literal["blur", "resize", "fourier"]
Model = TypeVar("Model", bound=torch.nn.Module)


@dataclass(frozen=True, eq=False)
class Filter:
    form: Form
    values: torch.Tensor
    """The blur's sigma, the size to shrink to, or a gain for each vertical and horizontal frequency from 0 to 111."""

    @classmethod
    def of_width(cls, form: Form, width: float) -> "Filter":
        return cls(form, torch.tensor(width, dtype=torch.float64))

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.form, self.values.tolist()])

    def __str__(self) -> str:
        if self.form == "fourier":
            return "a Fourier filter"
        return f"a blur of sigma {self.values:g}" if self.form == "blur" else f"a resize to {self.values:g} pixels"

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """Takes (..., height, width), and computes in float32 whatever their precision."""
        if pixels.ndim < 2 or not pixels.is_floating_point():
            raise InputError("The filter takes floating-point pixels, as (..., height, width). Scale them first.")
        with torch.autocast(pixels.device.type, enabled=False):
            planes = pixels.float().reshape(-1, 1, *pixels.shape[-2:])
            if self.form == "fourier":
                planes = apply_gains(planes, self.values.to(planes))
            elif self.form == "blur":
                planes = gaussian_blur(planes, float(self.values) * min(planes.shape[2:]) / SIDE)
            else:
                planes = down_and_upsample(planes, float(self.values))
        return torch.empty_like(pixels).copy_(planes.reshape(pixels.shape))

    def apply(self, model: Model) -> Model:
        """Returns `model`, which now sees every image through the filter."""
        if _filter_hooks(model):
            raise InputError("This model has a filter already. Take it off first, with remove(model).")
        _input_module(model).register_forward_pre_hook(_Hook(self), with_kwargs=True)
        return model


def remove_filter(model: Model) -> Model:
    if not (keys := _filter_hooks(model)):
        raise InputError("This model has no filter to remove. Give the one that apply returned.")
    for key in keys:
        compat.remove_forward_pre_hook(_input_module(model), key)
    return model


@dataclass(frozen=True)
class _Hook:
    low_pass: Filter

    @property
    def fingerprint(self) -> str:
        return self.low_pass.fingerprint

    def __call__(self, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if arguments:
            return (self.low_pass(arguments[0]), *arguments[1:]), keywords
        name = "pixel_values" if "pixel_values" in keywords else next(iter(keywords))
        return arguments, keywords | {name: self.low_pass(keywords[name])}


def _filter_hooks(model: Any) -> list[int]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"A filter goes before a torch module, and this is a {type(model).__name__}.")
    return [key for key, hook in compat.forward_pre_hooks(_input_module(model)).items() if isinstance(hook, _Hook)]


def _input_module(model: Any) -> torch.nn.Module:
    """The module that all images pass. In transformers that is the trunk: a model has several ways in around it."""
    if not hasattr(model, "can_generate"):
        # OpenCLIP's encode_image, and its like, go straight to the tower.
        towers = (getattr(model, name, None) for name in ("visual", "vision_model"))
        return _stem(next((tower for tower in towers if isinstance(tower, torch.nn.Module)), model))
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    module = getattr(inner, "vision_model", inner.base_model)
    if "pixel_values" not in (inner.main_input_name, getattr(module, "main_input_name", None)):
        raise InputError(f"A {type(inner).__name__} is not supported. Give an image classifier, or CLIP or SigLIP.")
    return module


def _stem(model: torch.nn.Module) -> torch.nn.Module:
    """timm's `forward_features` passes by the model's own hooks, but not by the one convolution that reads colours."""
    readers = [one for one in model.modules() if isinstance(one, torch.nn.Conv2d) and one.in_channels == _COLOURS]
    return readers[0] if hasattr(model, "forward_features") and len(readers) == 1 else model


def gaussian_blur(planes: torch.Tensor, sigma: float) -> torch.Tensor:
    """Of (planes, 1, height, width). The kernel reaches four sigmas, and the image is mirrored at its edges."""
    radius = min(math.ceil(4 * sigma), min(planes.shape[2:]) - 1)
    if not radius:
        return planes
    kernel = (-0.5 * (torch.arange(-radius, radius + 1).to(planes) / sigma) ** 2).softmax(0)
    # As channels of one image, the planes take the fast path for depthwise convolutions.
    padded = functional.pad(planes.transpose(0, 1), (radius,) * 4, mode="reflect")
    for shape in ((-1, 1), (1, -1)):
        padded = functional.conv2d(padded, kernel.view(shape).repeat(len(planes), 1, 1, 1), groups=len(planes))
    return padded.transpose(0, 1)


def down_and_upsample(planes: torch.Tensor, side: float) -> torch.Tensor:
    size = planes.shape[2:]
    if side >= min(size):
        return planes
    small = functional.interpolate(
        planes, [round(side * one / min(size)) for one in size], mode="bicubic", antialias=True
    )
    return functional.interpolate(small, size, mode="bicubic")


def apply_gains(planes: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Mirroring the quadrant of gains over both axes changes amplitudes only, and keeps the image real."""
    size = planes.shape[2:]
    down, across = (
        (torch.fft.fftfreq(length, device=planes.device).abs() * min(size)).round().long().clamp(max=QUADRANT - 1)
        for length in size
    )
    whole = gains[down][:, across[: size[1] // 2 + 1]].clone()
    whole[0, 0] = 1
    return torch.fft.irfft2(torch.fft.rfft2(planes) * whole, size)
