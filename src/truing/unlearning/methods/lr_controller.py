"""Adaptive learning rate and early stopping for unlearning.

The training batches give the forget and retain scores for free. While forgetting lags behind a straight line to the
target, the learning rate grows; when the retain score drops, it shrinks. A full evaluation runs only when the batches
say that the targets are met.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truing.core.fingerprints import derive_seed
from truing.models.nn.device_map import weights_of
from truing.training.loop import Parameters, Procedure, Update, batch_at, train_steps
from truing.training.settings import LORA, TrainingConfig
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.tasks import SIDES, Side, TrainingDefaults

clock = time.monotonic

_LR_GROWTH, _LR_BACKOFF, _LR_DECAY = 1.3, 0.8, 0.95
_MAX_LR_SCALES = {"lora": 12.0, "qlora": 12.0, "sgd": 100.0}
_DEFAULT_MAX_LR_SCALE = 30.0
_MIN_LR_SCALE = 0.05
_STRAINED, _HARMED = 0.85, 0.7  # Shares of the retain target: the learning rate stops growing; forgetting pauses.
_EMA_WEIGHT = 0.5
_MAX_EVAL_RETAIN_ROWS = 512
_EPOCHS_TO_TARGET = 3
_COLUMNS = ("rate", "left", "kept")


@dataclass(frozen=True)
class TrainingPlan:
    training: TrainingConfig
    """Its `steps` is the maximum, and its `rate` the initial learning rate."""
    defaults: TrainingDefaults
    adapts_learning_rate: bool = True
    stops: bool = True
    seconds: float | None = None


@dataclass(frozen=True)
class TrainingResult:
    steps: int
    seconds: float
    left: float
    kept: float
    met: bool
    log: list[dict[str, float]]


def initial_learning_rate(network: nn.Module, weights: str, optimizer: str) -> float:
    """A cautious learning rate, from the size of the weights and the depth over which their changes add up."""
    if optimizer == "sgd":
        return 0.002
    layers = [
        (float(weight[0].numel()), float(weight.norm(dtype=torch.float32)) / math.sqrt(len(weight)))
        for weight in weights_of(network)
        if weight.ndim > 1
    ]
    inputs, gains = torch.tensor(layers).T
    # The down projections are about a sixth of the matrices, so each must move that much further.
    each = 0.01 * gains if weights in LORA else (2.7 if weights == "down" else 0.45) * gains / inputs
    learning_rate = each.median() / len(layers)
    return float(f"{learning_rate:.2g}") or 1e-4


def default_plan(network: nn.Module, defaults: TrainingDefaults, seed: int) -> TrainingPlan:
    training = TrainingConfig(
        steps=defaults.max_steps,
        learning_rate=initial_learning_rate(network, defaults.weights, defaults.optimizer),
        batch_size=defaults.batch_size,
        weights=defaults.weights,
        optimizer=defaults.optimizer,
        seed=seed,
    )
    return TrainingPlan(training, defaults)


def restore(method: Method, network: nn.Module, plan: TrainingPlan, checkpoint: Path) -> None:
    """Loads the weights of a finished run from its checkpoint."""
    procedure = Procedure(lambda *_: (), method.optimizers, needs_replicas=True)
    train_steps(network, procedure, plan.training, masks=method.masks, checkpoint=checkpoint, label="loading")


def run(
    method: Method, network: nn.Module, plan: TrainingPlan, label: str, checkpoint: Path | None = None
) -> TrainingResult:
    """Trains `network` in place."""
    controller = _Controller(method, plan)
    procedure = Procedure(
        controller.updates, method.optimizers, state=method.state, needs_replicas=method.needs_replicas
    )
    losses = train_steps(network, procedure, plan.training, masks=method.masks, checkpoint=checkpoint, label=label)
    return controller.outcome(network, losses)


class _Controller:
    def __init__(self, method: Method, plan: TrainingPlan) -> None:
        self._method, self._plan, self._defaults = method, plan, plan.defaults
        training, size = plan.training, plan.training.batch_size
        self._epoch_steps = math.ceil(len(method.rows[method.driven_by]) / size)
        self._forget_epoch_steps = math.ceil(len(method.rows["forget"]) / size)
        self._horizon = max(self._defaults.steps_to_target, _EPOCHS_TO_TARGET * len(method.rows["forget"]) // size)
        self._first_left = float(method.start["forget"].mean())
        self._max_scale = _MAX_LR_SCALES.get(
            training.weights, _MAX_LR_SCALES.get(training.optimizer, _DEFAULT_MAX_LR_SCALE)
        )
        retain = range(len(method.rows["retain"]))
        stride = math.ceil(len(retain) / _MAX_EVAL_RETAIN_ROWS) or 1
        self._eval_rows = {"forget": range(len(method.rows["forget"])), "retain": retain[::stride]}
        # Scoring a row costs about a third of training on it, and should take no more than a fifth of the time.
        self._rest = math.ceil(sum(map(len, self._eval_rows.values())) / (2 * size))
        first = {"pace": 1, "left": self._first_left, "kept": 1, "gauged_at": -self._rest, "seconds": 0, "met": 0}
        method.state.clear()
        method.state.update({name: torch.tensor(float(value), dtype=torch.float64) for name, value in first.items()})
        method.state["log"] = torch.zeros(0, len(_COLUMNS) + len(method.logs), dtype=torch.float64)

    def updates(self, network: nn.Module, step: int) -> Iterator[Update]:
        began, method, training = clock(), self._method, self._plan.training
        if self._is_over(network, step):
            return
        batch = {
            side: batch_at(step, range(len(rows)), training.batch_size, derive_seed(training.seed, side))
            if rows
            else []
            for side, rows in method.rows.items()
        }
        needs_unlearning = self["left"] > self._defaults.forget_target or step < self._forget_epoch_steps
        is_harmed = self["kept"] < _HARMED * self._defaults.retain_target
        unlearns = not self._plan.stops or not method.recovers_retain or (needs_unlearning and not is_harmed)
        context = StepContext(step, batch, unlearns, is_exact=not self._plan.stops, lr_scale=self["pace"])
        for update in method.updates(network, context):
            yield replace(update, lr_scale=partial(self._scaled, update))
        self._watch(network, context)
        entry = [training.learning_rate_at(step) * self["pace"], self["left"], self["kept"]]
        entry += [context.logged.get(name, math.nan) for name in method.logs]
        method.state["log"] = torch.cat([method.state["log"], torch.tensor([entry], dtype=torch.float64)])
        if self._plan.adapts_learning_rate:
            self._adjust_learning_rate(context)
        self["seconds"] += clock() - began

    def outcome(self, network: nn.Module, losses: list[float]) -> TrainingResult:
        if not self["met"]:
            self._evaluate(network, "forget")
            self._evaluate(network, "retain")
        names, log = ("loss", *_COLUMNS, *self._method.logs), self._method.state["log"].tolist()
        entries = [dict(zip(names, (loss, *entry), strict=True)) for loss, entry in zip(losses, log, strict=True)]
        finite = [{name: value for name, value in entry.items() if math.isfinite(value)} for entry in entries]
        met = self["left"] <= self._defaults.forget_target and self["kept"] >= self._defaults.retain_target
        return TrainingResult(len(losses), self["seconds"], self["left"], self["kept"], met, finite)

    def __getitem__(self, name: str) -> float:
        return float(self._method.state[name])

    def __setitem__(self, name: str, value: float) -> None:
        self._method.state[name] = torch.tensor(value, dtype=torch.float64)

    def _scaled(self, update: Update, parameters: Parameters) -> float:
        return self["pace"] * (update.lr_scale(parameters) if callable(update.lr_scale) else update.lr_scale)

    def _is_over(self, network: nn.Module, step: int) -> bool:
        plan = self._plan
        if self._defaults.evaluates_each_step and step:
            self._evaluate(network, "forget")
        if not plan.stops or step < self._epoch_steps:
            return False
        if plan.seconds is not None and self["seconds"] >= plan.seconds:
            return True
        if not self._looks_done() or not (self._defaults.evaluates_each_step or step >= self["gauged_at"] + self._rest):
            return False
        self["gauged_at"] = step
        for side in SIDES:
            if self._looks_done():
                self._evaluate(network, side)
        self["met"] = self._looks_done()
        return self._looks_done()

    def _looks_done(self) -> bool:
        is_kept = self["kept"] >= self._defaults.retain_target or not self._method.recovers_retain
        return self["left"] <= self._defaults.forget_target and is_kept

    def _evaluate(self, network: nn.Module, side: Side) -> None:
        if indices := self._eval_rows[side]:
            self._record(
                side, indices, self._method.progress(network, side, indices, self._defaults.eval_batch_size), 1.0
            )

    def _watch(self, network: nn.Module, context: StepContext) -> None:
        for side, indices in context.batch.items():
            if indices and not (side == "forget" and self._defaults.evaluates_each_step):
                values = context.seen.get(side)
                values = self._method.progress(network, side, indices, len(indices)) if values is None else values
                self._record(side, indices, values, _EMA_WEIGHT)

    def _record(self, side: Side, indices: Any, values: torch.Tensor, share: float) -> None:
        """Scores are relative to the same rows' before training, so that easy and hard batches compare."""
        start = float(self._method.start[side][list(indices)].sum())
        if start > 0:
            name, scale = ("left", self._first_left) if side == "forget" else ("kept", 1.0)
            worst = self._defaults.worst_row_weight * float(values.max()) if side == "forget" else 0.0
            self[name] += share * (max(worst, scale * float(values.sum()) / start) - self[name])

    def _adjust_learning_rate(self, context: StepContext) -> None:
        defaults = self._defaults
        due = self._first_left + (defaults.forget_target - self._first_left) * min(
            1.0, (context.step + 1) / self._horizon
        )
        if self["kept"] < _HARMED * defaults.retain_target and context.unlearns:
            factor = _LR_BACKOFF
        elif not context.unlearns:
            factor = _LR_DECAY if self["pace"] > 1 else 1.0
        else:
            factor = _LR_GROWTH if self["left"] > due and self["kept"] >= _STRAINED * defaults.retain_target else 1.0
        self["pace"] = min(self._max_scale, context.max_lr_scale, max(_MIN_LR_SCALE, self["pace"] * factor))
