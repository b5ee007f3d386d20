"""Each pixel's place on its schedule (Hu et al., 2026, "Asynchronous Denoising Diffusion Models").

A place is counted in ordinary steps: it starts at the number of steps, and is 0 at the last call of the network.
"""

import math
from typing import Any

import torch
from torch import Tensor

from truing.vision.fidelity.settings import Schedule


def advance(place: Tensor, strength: Tensor, schedule: Schedule, left: int, steps: int) -> Tensor:
    """The next place, with `left` updates to go. It starts from wherever the pixel is, so masks may change freely."""
    if left <= 1:
        return torch.full_like(place, left - 1)
    linear = place - place / left
    pace = 1 - strength
    match schedule:
        case "linear":
            return linear
        case "quadratic":
            concave = linear + strength * (left - 1) / steps
        case "piecewise":
            concave = torch.minimum(place - pace, (1 + strength) * (left - 1))
        case "exponential":
            concave = place - pace - (place - pace * left) * math.expm1(1 / steps) / math.expm1(left / steps)
    return torch.where(strength > 0, concave, linear)


class TimestepSchedule:
    """From places to timesteps. Whole places are a DDIM scheduler's own timesteps, whatever their spacing."""

    def __init__(self, scheduler: Any, device: torch.device) -> None:
        own = scheduler.timesteps.flip(0).to(device, torch.float32)
        self._last = scheduler.config.num_train_timesteps - 1
        stride = scheduler.config.num_train_timesteps // len(own)
        self._calls = torch.cat([own, own[-1:] + stride])
        # DDIM lands one whole stride lower, which under some spacings is not quite its next timestep.
        self._landings = torch.cat([own - stride, own[-1:], own[-1:] + stride])

    def call(self, place: Tensor) -> Tensor:
        """The timestep that the UNet is conditioned on."""
        return self._between(self._calls, place, first=0)

    def landing(self, place: Tensor) -> Tensor:
        """The timestep whose noise a pixel has once it has stepped to `place`. Negative after the last step."""
        return self._between(self._landings, place, first=-1)

    def _between(self, knots: Tensor, place: Tensor, *, first: int) -> Tensor:
        below = (place.floor().long() - first).clamp(0, len(knots) - 2)
        exact = torch.lerp(knots[below], knots[below + 1], place - (below + first))
        return exact.round().long().clamp(max=self._last)
