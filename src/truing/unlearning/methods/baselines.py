"""Two fine-tuning baselines: refusals for the forget questions (IDK), and retraining a base on the retain set."""

from dataclasses import replace
from typing import Any, cast

from truing.core.errors import InputError
from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.core.subjects import Capability, offering
from truing.unlearning.abstention import read_refusals
from truing.unlearning.examples import TrainingExample, refusal_example
from truing.unlearning.methods.base import FineTuning
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Idk, Retrain
from truing.unlearning.methods.tasks import Task, TrainingDefaults

_RETRAINING_EPOCHS = 100


class RefusalTuning(FineTuning):
    def __init__(self, objective: Idk, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        self.set_examples(
            refusal_examples(cast(FactTask, task), read_refusals(objective.refusals, scope), scope.seed), task.retain
        )

    def extra_details(self) -> dict[str, Any]:
        return {"note": "This teaches refusals. It hides the facts, and does not remove them."}


class Retraining(FineTuning):
    def __init__(self, objective: Retrain, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        if objective.base is None:
            raise InputError("--method retrain needs --base: the model as it was before it saw the forget rows.")
        self._base = offering(scope.open("base", objective.base), {Capability.WEIGHTS})
        task.refuse_other_inputs(self._base, "--base")
        self.set_examples(task.retain)

    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        """It learns until it knows the retain rows about as well as the original does."""
        known = 1 - float(
            self.measure(model.network, "forget", range(len(self.task.retain)), defaults.eval_batch_size).mean()
        )
        model.release()
        try:
            super().prepare(self._base, defaults)
        finally:
            self._base.release()
        size = 2 * defaults.batch_size
        return replace(
            defaults,
            weights="all",
            batch_size=size,
            forget_target=1 - known * (1 + defaults.retain_target) / 2,
            max_steps=max(defaults.max_steps, _RETRAINING_EPOCHS * len(self.task.retain) // size),
            evaluates_each_step=False,
        )

    def starting_point(self, model: Any) -> Any:
        return self._base


def refusal_examples(task: FactTask, refusals: list[str], seed: int) -> list[TrainingExample]:
    """Each forget question with a refusal of its own."""
    examples = [
        refusal_example(fact, task.encoder, refusals[derive_seed(seed, fact.shown) % len(refusals)])
        for fact in (example.fact for example in task.forget if example.fact.prompt)
    ]
    if not examples:
        raise InputError("This method teaches refusals, and the forget rows are text with no question. Use another.")
    return examples
