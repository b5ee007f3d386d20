"""The training loop. A method supplies rows and an objective; batching, seeds, masks and resuming are here."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn

from truing.core import progress
from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.training.checkpoints import Checkpoint
from truing.training.selection import trainable
from truing.training.settings import Training

Row = TypeVar("Row")
Objective = Callable[[nn.Module, list[Row]], torch.Tensor]

_FLOAT16_SCALES = (4096, 64, 1)


def train(
    network: nn.Module,
    rows: Sequence[Row],
    objective: Objective[Row],
    settings: Training,
    *,
    masks: Mapping[str, torch.Tensor] | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[], None] | None = None,
    label: str = "training",
) -> list[float]:
    """Trains `network` in place, and returns each step's loss.

    `masks` names the only parameters to train, and marks their entries that may move; all else stays bit-identical.
    With a `checkpoint` file, a run that was killed goes on to the same weights as an unbroken one.
    """
    first = next(network.parameters())
    device, precision = first.device, first.dtype
    accelerator = Accelerator(cpu=device.type == "cpu", device_placement=False)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings.seed)
        with trainable(network, settings, masks) as parameters:
            # Weight decay would move masked weights, even though their gradient is zero.
            adam = torch.optim.AdamW(parameters.values(), lr=settings.rate, weight_decay=0.0)
            saved = Checkpoint(checkpoint, parameters, adam)
            losses = saved.restore()
            model, optimizer = accelerator.prepare(network, adam)
            with progress.task(label, settings.steps, done=len(losses)) as advance:
                for step in range(len(losses), settings.steps):
                    torch.manual_seed(derive_seed(settings.seed, step))
                    batch = [rows[index] for index in _batch_at(step, len(rows), settings)]
                    losses.append(
                        _backward(partial(objective, model, batch), parameters, masks, accelerator, precision)
                    )
                    norm = accelerator.clip_grad_norm_(parameters.values(), settings.largest_gradient)
                    if not math.isfinite(losses[-1] + float(norm)):
                        raise InputError(f"{label.capitalize()} diverged at step {step + 1}. Lower its learning rate.")
                    optimizer.step()
                    if after_step:
                        after_step()
                    saved.save(losses, final=step + 1 == settings.steps)
                    advance(1)
    accelerator.free_memory()
    return losses


def _backward(
    compute_loss: Callable[[], torch.Tensor],
    parameters: Mapping[str, nn.Parameter],
    masks: Mapping[str, torch.Tensor] | None,
    accelerator: Accelerator,
    precision: torch.dtype,
) -> float:
    """Sets the masked gradients of one batch, and returns its loss."""
    device = next(iter(parameters.values())).device
    # Small gradients vanish in float16, so the loss is scaled up as far as it goes without overflow.
    for scale in _FLOAT16_SCALES if precision == torch.float16 else (1,):
        for parameter in parameters.values():
            parameter.grad = None
        with torch.autocast(device.type, precision, enabled=precision.itemsize < 4):
            loss = compute_loss()
        accelerator.backward(loss * scale)
        gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        if scale == 1 or all(gradient.isfinite().all() for gradient in gradients.values()):
            break
    for name, gradient in gradients.items() if masks or scale > 1 else ():
        gradient.mul_(masks[name] / scale if masks else 1 / scale)
    return float(loss.detach())


def _batch_at(step: int, count: int, settings: Training) -> list[int]:
    """A step's rows depend on the seed and the step alone. Each pass over the rows has an order of its own."""
    size = min(settings.batch_size, count)
    draws = (divmod(draw, count) for draw in range(step * size, (step + 1) * size))
    return [int(_order(derive_seed(settings.seed, "pass", epoch), count)[offset]) for epoch, offset in draws]


@lru_cache(maxsize=2)
def _order(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
