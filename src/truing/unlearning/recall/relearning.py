"""Relearning attack: if fine-tuning on half of the facts brings the rest back, they were hidden, not removed."""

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
from truing.unlearning.methods.base import FineTuning
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Unlearning

RELEARNT = 0.8


class Relearning:
    def __init__(self, facts: Sequence[Fact], key_words: KeyWords, seed: int) -> None:
        facts = [fact for fact in facts if not fact.is_choice]
        shuffled = sorted(facts, key=lambda fact: derive_seed(seed, "relearning", fact.shown))
        self.relearned, self.tested = shuffled[: len(facts) // 2], shuffled[len(facts) // 2 :]
        self._key_words, self._seed = key_words, seed
        # Any model would learn from the relearned half what it says outright.
        self._given_away = {stem for fact in self.relearned for stem in stems(f"{fact.shown}\n{fact.answer}")}

    def examples(self, model: LanguageModel, facts: Sequence[Fact]) -> list[TrainingExample]:
        """Examples of the facts that have a key word which the relearned half does not reveal."""
        examples = (example_of(fact, model.encoder, self._key_words, self._given_away) for fact in facts)
        return [example for example in examples if example.key_positions]

    @contextmanager
    def applied(self, model: LanguageModel) -> Iterator[tuple[LanguageModel, lr_controller.TrainingResult | None]]:
        """A copy fine-tuned with LoRA on the relearned half. The outcome is None if its training diverged."""
        with model.editing("relearning", lossless=False) as copy:
            outcome = None
            with suppress(Diverged):
                outcome = self._train(copy)
        try:
            yield copy, outcome
        finally:
            copy.release()

    def _train(self, model: LanguageModel) -> lr_controller.TrainingResult:
        task = FactTask(model, self.relearned, (), self._key_words)
        method = FineTuning(Unlearning(), task, Scope(seed=self._seed))
        method.set_examples(task.forget)
        defaults = replace(task.defaults(model.network), forget_target=1 - RELEARNT, steps_to_target=8)
        plan = lr_controller.default_plan(model.network, method.prepare(model, defaults), self._seed)
        return lr_controller.run(method, model.network, plan, "relearning")
