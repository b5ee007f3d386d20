"""Relearning: if teaching half of the facts again brings the other half back, they were hidden and not removed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from truing.core.fingerprints import derive_seed
from truing.core.scope import Scope
from truing.data.facts import Fact
from truing.models.language.model import LanguageModel
from truing.training.loop import Diverged
from truing.unlearning.examples import TrainingExample, example_of
from truing.unlearning.key_words import KeyWords, stems
from truing.unlearning.methods import lr_controller
from truing.unlearning.methods.base import Teaching
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Unlearning

RELEARNT = 0.8


class Relearning:
    def __init__(self, facts: Sequence[Fact], telling: KeyWords, seed: int) -> None:
        facts = [fact for fact in facts if not fact.is_choice]
        shuffled = sorted(facts, key=lambda fact: derive_seed(seed, "relearning", fact.shown))
        self.taught, self.tested = shuffled[: len(facts) // 2], shuffled[len(facts) // 2 :]
        self._telling, self._seed = telling, seed
        # Any model would learn from the taught half what it says outright.
        self._given_away = {stem for fact in self.taught for stem in stems(f"{fact.shown}\n{fact.answer}")}

    def lessons(self, model: LanguageModel, facts: Sequence[Fact]) -> list[TrainingExample]:
        """Those facts that have a telling word which the taught half does not give away."""
        lessons = (example_of(fact, model.encoder, self._telling, self._given_away) for fact in facts)
        return [lesson for lesson in lessons if lesson.telling]

    @contextmanager
    def applied(self, model: LanguageModel) -> Iterator[tuple[LanguageModel, lr_controller.Outcome | None]]:
        """A copy that has learnt the taught half, with LoRA. The outcome is None if its training diverged."""
        with model.editing("relearning", lossless=False) as taught:
            outcome = None
            with suppress(Diverged):
                outcome = self._train(taught)
        try:
            yield taught, outcome
        finally:
            taught.release()

    def _train(self, model: LanguageModel) -> lr_controller.Outcome:
        task = FactTask(model, self.taught, (), self._telling)
        method = Teaching(Unlearning(), task, Scope(seed=self._seed))
        method.teach(task.forget)
        defaults = replace(task.defaults(model.network), forget_target=1 - RELEARNT, steps_to_target=8)
        course = lr_controller.default_plan(model.network, method.prepare(model, defaults), self._seed)
        return lr_controller.run(method, model.network, course, "relearning")
