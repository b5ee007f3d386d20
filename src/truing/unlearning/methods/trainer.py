"""Runs one unlearning method under the user's settings, and retries at a lower learning rate if it diverges."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truing.core import progress
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.training.loop import Diverged
from truing.unlearning.methods import lr_controller
from truing.unlearning.methods.base import Method
from truing.unlearning.methods.tasks import Task, TrainingDefaults
from truing.unlearning.settings import Forget

_RETRIES = (1.0, 0.1, 0.01)  # Multiples of the first learning rate, for a run that diverges.
_OVERRIDABLE_DEFAULTS = {"weights", "optimizer", "forget_target", "retain_target", "max_steps"}
_PASSED_ON = {"lora_rank", "momentum", "weight_decay", "warmup_steps"}


@dataclass(frozen=True)
class Attempt:
    method: Method
    model: Any
    """The trained subject. Once released, it loads again from its checkpoint."""
    plan: lr_controller.TrainingPlan
    outcome: lr_controller.TrainingResult

    def describe(self) -> dict[str, Any]:
        outcome, training = self.outcome, self.plan.training
        return {
            "method": self.method.objective.name,
            "steps": outcome.steps,
            "seconds": round(outcome.seconds, 2),
            "weights": training.weights,
            "optimizer": training.optimizer,
            "first_rate": training.learning_rate,
            "highest_rate": max((entry["rate"] for entry in outcome.log), default=training.learning_rate),
            "left": outcome.left,
            "kept": outcome.kept,
            "met_targets": outcome.met,
        }


class Trainer:
    def __init__(self, settings: Forget, task: Task, scope: Scope) -> None:
        self.settings, self.task, self.scope = settings, task, scope
        self.spent = 0.0

    @property
    def seconds_left(self) -> float | None:
        return None if self.settings.max_seconds is None else max(0.0, self.settings.max_seconds - self.spent)

    def prepare(self, method: Method, original: Any) -> TrainingDefaults:
        """The user's settings override the method's defaults, and those the task's."""
        given = self.settings.model_dump(include=_OVERRIDABLE_DEFAULTS, exclude_none=True)
        if self.settings.training_batch:
            given["batch_size"] = self.settings.training_batch
        if "lora_rank" in self.settings.model_fields_set:
            given.setdefault("weights", "lora")
        try:
            return replace(method.prepare(original, replace(self.task.defaults(original.network), **given)), **given)
        finally:
            original.release()

    def attempt(self, method: Method, start: Any, defaults: TrainingDefaults, scratch: Path) -> Attempt:
        name = method.objective.name
        for multiple in _RETRIES if self.settings.rate is None else _RETRIES[:1]:
            try:
                attempt = self._train(method, start, defaults, scratch / f"{multiple}.safetensors", multiple)
            except Diverged as error:
                fault = str(error).removesuffix(" Lower its learning rate.")
                progress.say(fault)
            else:
                self.spent += attempt.outcome.seconds
                return attempt
        fix = (
            "Lower --rate, or leave it out."
            if self.settings.rate
            else f"Try --dtype float32, or another method than {name}."
        )
        raise InputError(f"{fault} No model was written. {fix}")

    def _train(
        self, method: Method, start: Any, defaults: TrainingDefaults, checkpoint: Path, multiple: float
    ) -> Attempt:
        def restore(model: Any) -> None:
            lr_controller.restore(method, model.network, plan, checkpoint)

        with start.editing("forget", replay=restore) as model:
            plan = self._plan(model.network, defaults, multiple)
            label = f"forgetting by {method.objective.name}"
            return Attempt(method, model, plan, lr_controller.run(method, model.network, plan, label, checkpoint))

    def _plan(self, network: Any, defaults: TrainingDefaults, multiple: float) -> lr_controller.TrainingPlan:
        settings, initial = self.settings, lr_controller.default_plan(network, defaults, self.scope.seed).training
        chosen = {
            "steps": settings.steps or initial.steps,
            "learning_rate": settings.rate or initial.learning_rate * multiple,
            "max_grad_norm": settings.max_gradient_norm,
        }
        training = initial.model_copy(update=settings.model_dump(include=_PASSED_ON) | chosen)
        adapts_learning_rate, stops = settings.rate is None, settings.steps is None
        return lr_controller.TrainingPlan(training, defaults, adapts_learning_rate, stops, self.seconds_left)
