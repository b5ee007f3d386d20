"""A DDIM scheduler with a timestep for each pixel, which an unmodified diffusers pipeline can drive."""

from typing import Any, Protocol

import torch
from torch import Tensor

from truing.vision.fidelity.sampling.schedules import TimestepSchedule, advance
from truing.vision.fidelity.settings import Schedule


class Regions(Protocol):
    """Which pixels are objects. A map of strengths has a row for each image, and is 0 outside the objects."""

    def first(self, latents: Tensor) -> Tensor: ...

    def refreshed(self, strengths: Tensor) -> Tensor:
        """The map for the next step, after a call of the network."""


class PixelScheduler:
    def __init__(self, ddim: Any, schedule: Schedule, regions: Regions) -> None:
        self._ddim = ddim
        self._schedule = schedule
        self._regions = regions
        self.timestep_maps: list[Tensor] = []
        """The timesteps of each UNet call, as (images, rows, columns)."""
        self.strength_maps: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ddim, name)

    def timestep_map(self, latents: Tensor) -> Tensor:
        """The timesteps of the next UNet call. The first call sets the size of the images."""
        if not self.timestep_maps:
            self._start(latents)
        return self.timestep_maps[-1]

    def step(
        self, output: Tensor, _: Any, sample: Tensor, eta: float = 0.0, generator: Any = None, return_dict: bool = False
    ) -> tuple[Tensor]:
        from diffusers.utils.torch_utils import randn_tensor

        now = self._signal[self.timestep_maps[-1]][:, None]
        left = self._advance()
        then = self._signal[self._timeline.landing(self._place).clamp(min=-1)][:, None]
        clean, noise = self._parts(output.float(), sample.float(), now)
        # A slow pixel may stand still, and at a signal of zero the ratio would be 0 / 0.
        variance = torch.where(then > now, eta**2 * (1 - then) / (1 - now) * (1 - now / then), 0)
        stepped = then.sqrt() * clean + (1 - then - variance).clamp(min=0).sqrt() * noise
        if eta > 0:  # Sampled as DDIM samples it, so that a seed means the same to both.
            fresh = randn_tensor(output.shape, generator=generator, device=output.device, dtype=output.dtype)
            stepped += variance.sqrt() * fresh
        strengths = self._regions.refreshed(self.strength_maps[-1])
        if left:
            self.strength_maps.append(strengths)
            self.timestep_maps.append(self._timeline.call(self._place))
        return (stepped.to(sample.dtype),)

    def _start(self, latents: Tensor) -> None:
        ddim, device = self._ddim, latents.device
        self._timeline = TimestepSchedule(ddim, device)
        self._signal = torch.cat([ddim.alphas_cumprod, ddim.final_alpha_cumprod.reshape(1)]).to(device, torch.float32)
        self.strength_maps.append(self._regions.first(latents))
        self._place = torch.full_like(self.strength_maps[0], len(ddim.timesteps))
        self._advance()
        self.timestep_maps.append(self._timeline.call(self._place))

    def _advance(self) -> int:
        steps = len(self._ddim.timesteps)
        left = steps - len(self.timestep_maps)
        self._place = advance(self._place, self.strength_maps[-1], self._schedule, left, steps)
        return left

    def _parts(self, output: Tensor, sample: Tensor, signal: Tensor) -> tuple[Tensor, Tensor]:
        """The clean image and the noise that the network's output implies."""
        config, kept, lost = self._ddim.config, signal.sqrt(), (1 - signal).sqrt()
        if config.prediction_type == "v_prediction":
            clean, noise = kept * sample - lost * output, kept * output + lost * sample
        else:
            clean, noise = (sample - lost * output) / kept, output
        return clean.clamp(-config.clip_sample_range, config.clip_sample_range) if config.clip_sample else clean, noise
