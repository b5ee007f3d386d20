"""The `forget` repair."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truing.core.components import Check
from truing.core.dispatch import by_capability
from truing.core.errors import InputError, Problems
from truing.core.files import write_text
from truing.core.findings import Artefact
from truing.core.implementations import RepairImpl
from truing.core.scope import Scope
from truing.core.subjects import Capability, Work
from truing.core.wording import count, flag, listed
from truing.models.classifiers.settings import LabelledTest
from truing.training.settings import LORA
from truing.unlearning.methods.auto import Search
from truing.unlearning.methods.figures import training_picture
from truing.unlearning.methods.options import MethodOptions
from truing.unlearning.methods.settings import Auto, Objective, Unlearning
from truing.unlearning.methods.tasks import Task
from truing.unlearning.methods.trainer import Attempt, Trainer
from truing.unlearning.settings import Forget

# Each makes a `Task` from `(settings, subject, scope, answers)`. Without `answers`, a row may be a question alone.
_TASKS = {
    Capability.SCORE: "truing.unlearning.methods.language_task:fact_task",
    Capability.CLASSIFY: "truing.unlearning.classifiers.task:ClassTask",
}
_TYPICAL_EPOCHS = 8
_STILL_THERE = "The old weights, and any adapter or checkpoint from their training, still hold the data: delete them."


class ForgetRepairImpl(RepairImpl):
    def __init__(self, settings: Forget, subject: Any, scope: Scope) -> None:
        self._subject = subject
        objective = _objective(settings, subject, scope)
        self._task: Task = by_capability(_TASKS, subject)(settings, subject, scope, objective.reads_answers)
        self._trainer = Trainer(settings, self._task, scope)
        self._method = (
            objective.build(self._trainer) if isinstance(objective, Auto) else objective.build(self._task, scope)
        )
        rows = 2 * _TYPICAL_EPOCHS * len(self._task.forget)
        self.work = Work(trained_tokens=rows * self._task.tokens_per_row)
        scope.note("A deletion holds no forget row back: recall verifies the very rows that it trained on.")

    def adjust_checks(self, checks: Sequence[Check]) -> list[Check]:
        """A classifier's held-out measure is its accuracy on --holdout, so it need not have rows for utility too."""
        if Capability.CLASSIFY not in self._subject.capabilities:
            return list(checks)
        return [check for check in checks if not isinstance(check, LabelledTest) or check.labelled is not None]

    def write(self, subject: Any, staging: Path, scratch: Path) -> Artefact:
        self._task.refuse_unknown(subject.network)
        if isinstance(self._method, Search):
            attempts, extra_details = self._method.run(subject, scratch)
        else:
            defaults = self._trainer.prepare(self._method, subject)
            attempts = [self._trainer.attempt(self._method, self._method.starting_point(subject), defaults, scratch)]
            extra_details = self._method.extra_details()
        attempts[-1].model.load().save(staging / "model")
        entries = [{"round": number, **entry} for number, one in enumerate(attempts, 1) for entry in one.outcome.log]
        lines = (json.dumps({"step": step, **entry}) + "\n" for step, entry in enumerate(entries, 1))
        write_text(staging / "training.jsonl", "".join(lines))
        summary = " ".join(filter(None, [self._summary(attempts), extra_details.pop("note", None), _STILL_THERE]))
        details = {"rounds": [attempt.describe() for attempt in attempts], **extra_details}
        pictures = [training_picture(entries)]
        return Artefact(path="model", loader="model", summary=summary, details=details, pictures=pictures)

    def _summary(self, attempts: Sequence[Attempt]) -> str:
        last, steps = attempts[-1], sum(attempt.outcome.steps for attempt in attempts)
        names = listed(list(dict.fromkeys(attempt.method.objective.name for attempt in attempts)))
        merged = ", with adapters that are now merged" * (last.plan.training.weights in LORA)
        missed = "" if last.outcome.met or not last.plan.stops else " It ended without meeting both of its targets."
        return f"Trained by {names} for {count(steps, 'step')}{merged}.{missed}"


def _objective(settings: Forget, subject: Any, scope: Scope) -> Unlearning:
    """The method's own settings. An option that belongs to another method is a mistake."""
    chosen = scope.registry.get(Unlearning, settings.method)
    chosen.require(subject)
    owners = scope.registry.all(Unlearning)
    given = {name: value for name in MethodOptions.model_fields if (value := getattr(settings, name)) is not None}
    with Problems() as problems:
        for name in (name for name in given if name not in chosen.model_fields):
            if takers := [other for other, owner in owners.items() if name in owner.model_fields]:
                problems.add(f"{flag(name)} is for --method {listed(takers, ' or ')}. Choose that, or drop the option.")
        if chosen is Auto and (settings.rate or settings.steps):
            problems.add("auto chooses its own --rate and --steps. Name a --method to set them.")
        if chosen.chooses_weights and not settings.allows_masks:
            problems.add(
                f"{chosen.name} chooses among all weights itself, and leaves the others as they are. "
                "Drop --weights, --lora-rank and --weight-decay."
            )
        if "lora_rank" in settings.model_fields_set and settings.weights not in (None, *LORA):
            problems.add("--lora-rank is for adapters. Drop it, or --weights.")
        if settings.steps and (settings.max_steps or settings.max_seconds):
            problems.add("--steps is exact, and leaves no room for --max-steps or --max-seconds. Drop one of them.")
    objective = chosen.parse({name: value for name, value in given.items() if name in chosen.model_fields})
    if isinstance(objective, Objective) and objective.forget_weight == objective.retain_weight == 0:
        raise InputError("--forget-weight and --retain-weight are both zero, which leaves no loss. Raise one.")
    return objective
