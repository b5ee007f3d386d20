"""`auto`: trains, tries to bring the knowledge back, and goes deeper or changes method until it stays away."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from truing.core import progress
from truing.core.files import slug
from truing.core.wording import listed
from truing.forgetting.unlearning.attempts import Attempt, Trainer
from truing.forgetting.unlearning.methods import Method
from truing.forgetting.unlearning.objectives import Auto, Unlearning
from truing.forgetting.unlearning.tasks import SIDES, Habits

_DEEPER = 0.4
_LEEWAY = 0.05  # The targets lie this far inside the limits of `recall`, and a step may use that room.


@dataclass(frozen=True)
class _Candidate:
    attempts: list[Attempt]
    shortfalls: dict[str, float]
    """By how much it misses each trial that it misses."""


class Search:
    def __init__(self, settings: Auto, trainer: Trainer) -> None:
        self._rounds, self._trainer, self._task, self._scope = settings.rounds, trainer, trainer.task, trainer.scope
        self._kept_by_original: dict[str, float] = {}

    def run(self, original: Any, scratch: Path) -> tuple[list[Attempt], dict[str, Any]]:
        """The attempts that made the best model, in order, and what to say of the search."""
        candidates: list[_Candidate] = []
        for name in self._task.methods_to_try:
            if candidates and (not candidates[-1].shortfalls or self._trainer.seconds_left == 0):
                break
            method = self._scope.registry.get(Unlearning, name)().build(self._task, self._scope)
            candidates += self._deepen(method, original, scratch / name)
            if candidates[-1].attempts[-1].outcome.met:
                break  # The method can do it. What is still missed, a weaker one would miss too.
        best = min(candidates, key=lambda candidate: sum(candidate.shortfalls.values()))
        tried = [one.attempts[-1].described() | {"shortfalls": one.shortfalls} for one in candidates]
        missed = f"No setting within the budget held {listed(list(best.shortfalls))}." if best.shortfalls else None
        return best.attempts, {"tried": tried, "note": missed, **best.attempts[-1].method.remarks()}

    def _deepen(self, method: Method, original: Any, scratch: Path) -> list[_Candidate]:
        usual = habits = self._trainer.prepare(method, original)
        start, attempts, candidates = original, list[Attempt](), []
        for number in range(self._rounds):
            attempt = self._trainer.attempt(method, start, habits, scratch / str(number))
            attempt.model.release()
            attempts, start = [*attempts, attempt], attempt.model
            shortfalls = {"as it is": _shortfall(attempt.outcome.left, attempt.outcome.kept, usual, 0.0)}
            for name, step in self._scope.steps.items():
                apply = partial(_at, step, scratch / str(number) / slug(name))
                if name not in self._kept_by_original:
                    unrepaired = original.altered(partial(_at, step, scratch / "original" / slug(name)))
                    self._kept_by_original[name] = self._standing(method, unrepaired, usual)[1]
                left, kept = self._standing(method, attempt.model.altered(apply), usual)
                shortfalls[f"after {name}"] = _shortfall(
                    left, kept / (self._kept_by_original[name] or 1), usual, _LEEWAY
                )
            candidates.append(_Candidate(attempts, {trial: by for trial, by in shortfalls.items() if by > 0}))
            if not candidates[-1].shortfalls or not attempt.outcome.met or self._trainer.seconds_left == 0:
                break
            progress.say(f"It does not hold {listed(list(candidates[-1].shortfalls))} yet. Going deeper.")
            habits = replace(
                habits,
                forget_target=min(habits.forget_target, attempt.outcome.left) * habits.deepening,
                retain_target=1 - (1 - habits.retain_target) * _DEEPER,
            )
        return candidates

    def _standing(self, method: Method, model: Any, habits: Habits) -> tuple[float, float]:
        try:
            left, kept = (
                method.measure(model.network, side, range(len(method.rows[side])), habits.gauge_size) for side in SIDES
            )
        finally:
            model.release()
        return float(left.mean()), float(kept.mean())


def _at(step: Callable[[Any, Path], None], scratch: Path, model: Any) -> None:
    step(model, scratch)


def _shortfall(left: float, kept: float, habits: Habits, leeway: float) -> float:
    return max(0.0, left - habits.forget_target - leeway / 2) + max(0.0, habits.retain_target - leeway / 2 - kept)
