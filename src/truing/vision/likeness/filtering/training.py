"""Trains a Fourier filter under which a frozen model answers as the ideal responder does."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from truing.data.images import Image
from truing.models.nn.data_parallel import split_forward
from truing.training.loop import train
from truing.training.settings import TrainingConfig
from truing.vision.likeness.benchmark import CLASSES, Stimulus
from truing.vision.likeness.filtering.filters import QUADRANT, Filter, gaussian_blur
from truing.vision.likeness.frontier import ideal_answers
from truing.vision.likeness.observers import Observer
from truing.vision.likeness.scores import People, cells_of
from truing.vision.likeness.settings import LowPass

BATCH_SIZE = 8
_SMOOTHING = 6.0  # The paper's gamma: the sigma, in frequencies, by which the gains are blurred.
_FIRST_NOISE = 0.01


class _Gains(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        noise = torch.randn(QUADRANT, QUADRANT, generator=torch.Generator().manual_seed(seed))
        self.raw = nn.Parameter(1 + _FIRST_NOISE * noise)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def smoothed(self) -> torch.Tensor:
        """Mirroring at the quadrant's edges, as the blur does, is what the whole spectrum would give."""
        return gaussian_blur(self.raw[None, None], _SMOOTHING)[0, 0]


def learn_filter(
    observer: Observer,
    stimuli: Sequence[Stimulus],
    people: People,
    images: Mapping[str, Image],
    settings: LowPass,
    *,
    seed: int,
    checkpoint: Path,
) -> tuple[Filter, list[float]]:
    """The observer's weights must be frozen. Also returns each step's loss."""
    cells = cells_of(stimuli, people)
    targets = ideal_answers(cells, people)
    # An image is sampled about as often as it weighs in the score.
    least = min(cell.weight / len(cell.stimuli) for cell in cells)
    rows = [one for cell in cells for one in cell.stimuli * round(cell.weight / len(cell.stimuli) / least)]
    network = observer.model.network
    observer.prepare()
    gains = _Gains(seed).to(next(network.parameters()).device)

    def scored(batch: Sequence[Stimulus]) -> torch.Tensor:
        pixels = torch.stack([observer.pixels(images[stimulus.id]) for stimulus in batch])
        return observer.scores(network, pixels, Filter("fourier", gains.smoothed()))

    def objective(_: nn.Module, batch: list[Stimulus]) -> torch.Tensor:
        scores = split_forward(scored, batch)
        wanted = torch.tensor([CLASSES.index(targets[stimulus]) for stimulus in batch], device=scores.device)
        fit = nn.functional.cross_entropy(scores / gains.log_temperature.exp(), wanted)
        return fit + settings.l1_weight * gains.raw.abs().sum()

    training = TrainingConfig(steps=settings.steps, learning_rate=settings.rate, batch_size=BATCH_SIZE, seed=seed)
    losses = train(gains, rows, objective, training, checkpoint=checkpoint, label="learning the filter")
    return Filter("fourier", gains.smoothed().detach().cpu().contiguous()), losses
