"""The training loop. A method supplies an objective or its updates; batching, seeds, masks and resuming are here."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from truing.compat import patched_forward
from truing.core import distributed, progress
from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.data_parallel import average_gradients, data_parallel, is_shard
from truing.models.nn.devices import free_memory
from truing.training.checkpoints import Checkpoint
from truing.training.settings import LORA, TrainingConfig
from truing.training.sharding import can_shard, sharded
from truing.training.trainable import trainable

Row = TypeVar("Row")
Objective = Callable[[nn.Module, list[Row]], torch.Tensor]
Loss = Callable[[], torch.Tensor]
Parameters = Mapping[str, nn.Parameter]

_FLOAT16_SCALES = (4096, 64, 1)
_MIN_WEIGHTS_TO_FUSE = 10**6


class Diverged(InputError):
    """A loss or a gradient is no longer finite."""


@dataclass(frozen=True)
class Update:
    """One step of one optimiser."""

    loss: Loss | Sequence[Loss]
    """Several are summed, and each one's graph is freed before the next is built. With none, no weight moves."""
    optimizer: int = 0
    """Updates that name the same optimiser share its moments."""
    lr_scale: float | Callable[[Parameters], float] = 1.0
    """Multiplies the network's learning rate. A function sees the gradients, and may change them."""


@dataclass(frozen=True)
class Procedure:
    """What a method does at each step, where that is more than descending on one loss."""

    updates: Callable[[nn.Module, int], Iterable[Update]]
    """The updates of a step, each carried out before the next is asked for. A step without any ends the training."""
    optimizers: int = 1
    extra: Parameters = field(default_factory=dict)
    """Parameters outside the network. One that has no part in an update's loss stays bit-identical."""
    extra_learning_rate: float = 0.0
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """What the method remembers from step to step. It is saved and restored with the weights."""
    needs_replicas: bool = False
    """Whether each process must hold the whole network: to generate, or to read or differentiate its gradients."""


def train(
    network: nn.Module,
    rows: Sequence[Row],
    objective: Objective[Row],
    settings: TrainingConfig,
    *,
    masks: Mapping[str, torch.Tensor] | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[], None] | None = None,
    label: str = "training",
    needs_replicas: bool = False,
) -> list[float]:
    """Minimises `objective`, on one batch of `rows` at each step."""

    def updates(model: nn.Module, step: int) -> list[Update]:
        return [Update(partial(objective, model, batch_at(step, rows, settings.batch_size, settings.seed)))]

    procedure = Procedure(updates, needs_replicas=needs_replicas)
    return train_steps(
        network, procedure, settings, masks=masks, checkpoint=checkpoint, after_step=after_step, label=label
    )


def train_steps(
    network: nn.Module,
    procedure: Procedure,
    settings: TrainingConfig,
    *,
    masks: Mapping[str, torch.Tensor] | None = None,
    checkpoint: Path | None = None,
    after_step: Callable[[], None] | None = None,
    label: str = "training",
) -> list[float]:
    """Trains `network` in place, and returns the last loss of each step.

    `masks` names the only parameters to train, and marks their entries that may move; all else stays bit-identical.
    With a `checkpoint` file, a run that was killed goes on to the same weights as an unbroken one.
    Several processes each take every step with the whole batch, and split its passes as `data_parallel.py` says.
    They shard the network too, unless the procedure needs replicas.
    """
    first = next(network.parameters())
    device, precision = first.device, first.dtype
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), ExitStack() as stack:
        torch.manual_seed(settings.seed)
        own = stack.enter_context(trainable(network, settings, masks))
        stack.enter_context(fast_matmul(network))
        if precision.itemsize < 4:  # A method also runs the network outside its loss, to measure its progress.
            stack.enter_context(patched_forward({network: computing_in(device, precision)(network.forward)}))
        # Under LoRA the optimiser is small, and verification needs the frozen weights whole in any case.
        needs_replicas = procedure.needs_replicas or procedure.extra or masks is not None or settings.weights in LORA
        if (group := distributed.group()) and not needs_replicas and can_shard(network):
            shards = stack.enter_context(sharded(network, group))
            own = {name: shards[name] for name in own}
        stack.enter_context(data_parallel())
        losses = _take_steps(network, own, procedure, settings, masks, precision, checkpoint, after_step, label)
    for parameter in procedure.extra.values():
        parameter.grad = None
    free_memory(sum(parameter.numel() for parameter in network.parameters()))
    return losses


def _take_steps(
    network: nn.Module,
    own: Parameters,
    procedure: Procedure,
    settings: TrainingConfig,
    masks: Mapping[str, torch.Tensor] | None,
    precision: torch.dtype,
    checkpoint: Path | None,
    after_step: Callable[[], None] | None,
    label: str,
) -> list[float]:
    parameters = {**own, **procedure.extra}
    optimizers = [_optimizer(own, procedure, settings, masks) for _ in range(procedure.optimizers)]
    saved = Checkpoint(checkpoint, parameters, optimizers, procedure.state)
    losses, is_finished = saved.restore()
    if is_finished:
        return losses
    with progress.task(label, settings.steps, done=len(losses)) as advance:
        for step in range(len(losses), settings.steps):
            torch.manual_seed(derive_seed(settings.seed, step))
            loss = None
            for update in procedure.updates(network, step):
                parts = [update.loss] if callable(update.loss) else update.loss
                loss = _backward(parts, parameters, masks, precision)
                lr_scale = update.lr_scale(parameters) if callable(update.lr_scale) else update.lr_scale
                loss, lr_scale = distributed.broadcast(f"step {step + 1} of {label}", (loss, lr_scale))
                norm = _gradient_norm(parameters)
                if not math.isfinite(loss + float(norm)):
                    raise Diverged(f"{label.capitalize()} diverged at step {step + 1}. Lower its learning rate.")
                nn.utils.clip_grads_with_norm_(parameters.values(), settings.max_grad_norm, norm)
                optimizers[update.optimizer].param_groups[0]["lr"] = settings.learning_rate_at(step) * lr_scale
                optimizers[update.optimizer].step()
            if loss is None:
                break
            losses.append(loss)
            _agree_on_counters(procedure.state)
            if after_step:
                after_step()
            saved.save(losses, final=False)
            advance(1)
    saved.save(losses, final=True)
    return losses


def batch_at(step: int, rows: Sequence[Row], size: int, seed: int) -> list[Row]:
    """A step's rows depend on the seed and the step alone. Each epoch has an order of its own."""
    size = min(size, len(rows))
    positions = (divmod(position, len(rows)) for position in range(step * size, (step + 1) * size))
    return [rows[_order(derive_seed(seed, "pass", epoch), len(rows))[offset]] for epoch, offset in positions]


def computing_in(device: torch.device, precision: torch.dtype) -> torch.autocast:
    """Trained weights are kept in float32, and a network that came in 16 bits goes on computing in them."""
    return torch.autocast(device.type, precision, enabled=precision.itemsize < 4)


def _agree_on_counters(state: dict[str, torch.Tensor]) -> None:
    """A method may stop on its own clock, and no two processes have the same."""
    if distributed.group():
        own = {name: tensor.item() for name, tensor in state.items() if tensor.ndim == 0}
        for name, value in distributed.broadcast("the counters", own).items():
            state[name].fill_(value)


def _optimizer(
    own: Parameters, procedure: Procedure, settings: TrainingConfig, masks: Mapping[str, torch.Tensor] | None
) -> torch.optim.Optimizer:
    # Weight decay would move masked weights, even though their gradient is zero.
    decay = 0.0 if masks else settings.weight_decay
    groups = [
        {"params": list(own.values()), "lr": settings.learning_rate, "weight_decay": decay},
        {"params": list(procedure.extra.values()), "lr": procedure.extra_learning_rate, "weight_decay": 0.0},
    ]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum)
    # The fused kernel makes no temporary copies. It takes a weight and its moments to be laid out alike.
    trained = [*own.values(), *procedure.extra.values()]
    gains = sum(one.numel() for one in trained) >= _MIN_WEIGHTS_TO_FUSE and all(one.is_contiguous() for one in trained)
    return torch.optim.AdamW(groups, fused=gains or None)


def _gradient_norm(parameters: Parameters) -> torch.Tensor:
    norm: Any = nn.utils.get_total_norm([one.grad for one in parameters.values() if one.grad is not None])
    return norm.full_tensor() if is_shard(norm) else norm


def _backward(
    parts: Sequence[Loss],
    parameters: Parameters,
    masks: Mapping[str, torch.Tensor] | None,
    precision: torch.dtype,
) -> float:
    """Sets the masked gradients of one batch, and returns its loss."""
    first, group = next(iter(parameters.values())), distributed.group()
    # Small gradients vanish in float16, so the loss is scaled up as far as it goes without overflow.
    for scale in _FLOAT16_SCALES if precision == torch.float16 else (1,):
        for parameter in parameters.values():
            parameter.grad = None
        total = 0.0
        for compute_loss in parts:
            with computing_in(first.device, precision):
                loss = compute_loss()
            with group.communicating() if group and is_shard(first) else nullcontext():
                (loss * scale).backward()
            total += float(loss.detach())
        average_gradients([*parameters.values()])
        gradients = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        if scale == 1 or _gradient_norm(parameters).isfinite():
            break
    for name, gradient in gradients.items() if masks or scale > 1 else ():
        gradient.mul_(masks[name] / scale if masks and name in masks else 1 / scale)
    return total


@lru_cache(maxsize=8)
def _order(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)
