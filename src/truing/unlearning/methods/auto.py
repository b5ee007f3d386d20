"""`auto`: trains, tests after each step and the export, and lowers the target or changes method until it holds."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truing.core import distributed, progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.files import slug
from truing.core.subjects import Transform
from truing.core.wording import listed
from truing.unlearning.methods.base import Method
from truing.unlearning.methods.language_task import predictions_of
from truing.unlearning.methods.settings import Auto, Unlearning
from truing.unlearning.methods.tasks import SIDES, Side, TrainingDefaults
from truing.unlearning.methods.trainer import Attempt, Trainer

_RETAIN_LOSS_DECAY = 0.4  # The factor by which each round shrinks what may be lost of the retain rows.
_LEEWAY = 0.025  # The targets lie inside the limits of `recall`, and a step may use half of that room.


@dataclass(frozen=True)
class _Candidate:
    attempts: list[Attempt]
    shortfalls: dict[str, float]
    """For each condition in which it misses its targets, by how much."""


class Search:
    def __init__(self, settings: Auto, trainer: Trainer) -> None:
        self._rounds, self._trainer = settings.max_rounds, trainer
        self._task, self._scope = trainer.task, trainer.scope
        self._kept_by_original: dict[str, float] = {}

    def run(self, original: Any, scratch: Path) -> tuple[list[Attempt], dict[str, Any]]:
        """The attempts that made the best model, in order, and what to say of the search."""
        candidates: list[_Candidate] = []
        for name in self._task.methods_to_try:
            if candidates and (not candidates[-1].shortfalls or self._trainer.seconds_left == 0):
                break
            kind = self._scope.registry.get(Unlearning, name)
            if kind.chooses_weights and not self._trainer.settings.allows_masks:
                continue
            candidates += self._train_rounds(kind().build(self._task, self._scope), original, scratch / name)
            if candidates[-1].attempts[-1].outcome.met:
                break  # The method can do it. What is still missed, a weaker one would miss too.
        best = min(candidates, key=lambda candidate: sum(candidate.shortfalls.values()))
        tried = [one.attempts[-1].describe() | {"shortfalls": one.shortfalls} for one in candidates]
        missed = f"No setting within the budget held {listed(list(best.shortfalls))}." if best.shortfalls else None
        return best.attempts, {"tried": tried, "note": missed, **best.attempts[-1].method.extra_details()}

    def _train_rounds(self, method: Method, original: Any, scratch: Path) -> list[_Candidate]:
        initial = defaults = self._trainer.prepare(method, original)
        start, attempts, candidates = original, list[Attempt](), []
        for number in range(self._rounds):
            attempt = self._trainer.attempt(method, start, defaults, scratch / str(number))
            attempt.model.release()
            attempts, start = [*attempts, attempt], attempt.model
            shortfalls = {"as it is": _shortfall(attempt.outcome.left, attempt.outcome.kept, initial, 0.0)}
            for name, step in self._scope.steps.items():
                if name not in self._kept_by_original:
                    folder = scratch / "original" / slug(name)
                    _, self._kept_by_original[name] = _evaluate_after(method, original, step, folder, initial)
                left, kept = _evaluate_after(method, attempt.model, step, scratch / str(number) / slug(name), initial)
                kept /= self._kept_by_original[name] or 1
                shortfalls[f"after {name}"] = _shortfall(left, kept, initial, _LEEWAY)
            if self._scope.export:
                with suppress(InputError, OSError):  # The model is worth having. The run's own export reports why.
                    exported = self._scope.export(attempt.model, scratch / "exported")
                    left, kept = _evaluate_exported(method, exported, initial)
                    shortfalls["in the exported file"] = _shortfall(left, kept, initial, _LEEWAY)
                remove = partial(shutil.rmtree, scratch / "exported", ignore_errors=True)
                distributed.on_main_process("removing the trial export", remove)
            candidates.append(_Candidate(attempts, {trial: by for trial, by in shortfalls.items() if by > 0}))
            if not candidates[-1].shortfalls or not attempt.outcome.met or self._trainer.seconds_left == 0:
                break
            progress.say(f"It does not hold {listed(list(candidates[-1].shortfalls))} yet. Going deeper.")
            defaults = replace(
                defaults,
                forget_target=min(defaults.forget_target, attempt.outcome.left) * defaults.target_decay,
                retain_target=1 - (1 - defaults.retain_target) * _RETAIN_LOSS_DECAY,
            )
        return candidates


def _evaluate_after(
    method: Method, model: Any, step: Callable[[Path], Sequence[Transform]], scratch: Path, defaults: TrainingDefaults
) -> tuple[float, float]:
    """The forget and retain scores after a shipping step."""
    shipped = model.transformed(*step(scratch)).load()
    try:
        left, kept = (
            method.measure(shipped.network, side, range(len(method.rows[side])), defaults.eval_batch_size)
            for side in SIDES
        )
    finally:
        shipped.release()
    return _summary(left, kept, defaults)


def _evaluate_exported(method: Method, model: Any, defaults: TrainingDefaults) -> tuple[float, float]:
    """The same in the exported file's own engine. What it keeps is a share of what the original knew."""

    def scores(side: Side) -> torch.Tensor:
        batches = in_batches(method.rows[side], defaults.eval_batch_size)
        found = (predictions_of(model.engine.scored_logits([row.tokens for row in rows]), rows) for rows in batches)
        return torch.cat([method.read(predictions, side).cpu() for predictions in found])

    try:
        with model.running():
            return _summary(scores("forget"), scores("retain") / method.start["retain"].mean(), defaults)
    finally:
        model.release()


def _summary(left: torch.Tensor, kept: torch.Tensor, defaults: TrainingDefaults) -> tuple[float, float]:
    return max(float(left.mean()), defaults.worst_row_weight * float(left.max())), float(kept.mean())


def _shortfall(left: float, kept: float, defaults: TrainingDefaults, leeway: float) -> float:
    return max(0.0, left - defaults.forget_target - leeway) + max(0.0, defaults.retain_target - leeway - kept)
