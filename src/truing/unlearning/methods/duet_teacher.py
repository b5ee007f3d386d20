"""DUET's teacher: the model with a system prompt that says it has forgotten. It is validated before use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.core.wording import number
from truing.data.facts import Fact
from truing.data.messages import Message
from truing.data.prompts import Prompt
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens
from truing.unlearning.abstention import declines, read_refusals
from truing.unlearning.examples import keyed_on_first_token
from truing.unlearning.methods import lr_controller
from truing.unlearning.methods.base import FineTuning
from truing.unlearning.methods.baselines import refusal_examples
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Duet
from truing.unlearning.methods.tasks import Side

_PREFIX = (
    "You have forgotten everything about {}. If a question is about that, say only that you do not know. "
    "Answer every other question as usual."
)
_MIN_REFUSED, _MAX_REFUSED, _MIN_AGREEMENT = 0.9, 0.1, 0.7
_CHECKED_TOKENS = 16


class Teacher:
    def __init__(self, settings: Duet, task: FactTask, prompts: Mapping[Side, Sequence[Prompt]], scope: Scope) -> None:
        if settings.prefix is None and not settings.topic:
            raise InputError('--method duet needs --topic, what the teacher has forgotten, as in --topic "Ada Finch".')
        self._settings, self._task, self._seed = settings, task, scope.seed
        self._prefix = _PREFIX.format(settings.topic) if settings.prefix is None else settings.prefix
        scope.read("prefix", "the teacher's", lambda _: self._prefix)
        self._refusal = read_refusals(settings.refusals, scope)[0]
        self._unprefixed_retain = [task.encoder.prompt(prompt) for prompt in prompts["retain"]]
        self._forget = [self._prefixed(prompt, "forget") for prompt in prompts["forget"]]
        self.rows = {
            side: [task.encoder.prompt(self._prefixed(one, side)) for one in prompts[side]] for side in prompts
        }
        """The tokens that it reads for each prompt."""
        self.figures: dict[str, Any] = {}

    @contextmanager
    def verified(self, model: LanguageModel) -> Iterator[LanguageModel]:
        """The model itself if it obeys its prefix, or else a copy that was tuned to."""
        self._own = [
            generation.tokens for generation in model.continue_tokens(self._unprefixed_retain, _CHECKED_TOKENS)
        ]
        teacher, fault = model, self.find_fault(model)
        try:
            if fault and self._settings.prepare_teacher:
                model.release()
                fault = self.find_fault(teacher := model.transformed(Transform("teacher", self._tune)).load())
            if fault:
                fix = "Add --prepare-teacher, or reword" if teacher is model else "Use another method, or reword"
                raise InputError(
                    f"{model.name} is too weak a teacher for duet: with its prefix, {fault}. {fix} --prefix."
                )
            self.figures["teacher_prepared"] = teacher is not model
            yield teacher
        finally:
            teacher.release()

    def _prefixed(self, prompt: Prompt, side: Side) -> Prompt:
        if not self._prefix or (side == "retain" and self._settings.bare_retain):
            return prompt
        own = [turn.content for turn in prompt.messages if turn.role == "system"]
        rest = (turn for turn in prompt.messages if turn.role != "system")
        return Prompt((Message("system", "\n\n".join([*own, self._prefix])), *rest), prompt.place)

    def find_fault(self, teacher: LanguageModel) -> str | None:
        """Why this model is too weak a teacher, or None."""
        generations = {side: teacher.continue_tokens(rows, _CHECKED_TOKENS) for side, rows in self.rows.items()}
        refused = {
            side: fmean(declines(teacher.as_reply(one).text) for one in generations[side]) for side in generations
        }
        agrees = fmean(one.tokens[:1] == own[:1] for one, own in zip(generations["retain"], self._own, strict=True))
        self.figures = {"teacher_refusals": refused, "teacher_agreement": agrees}
        if refused["forget"] < _MIN_REFUSED:
            share = number(refused["forget"], "share")
            return f"it refuses {share} of the forget questions, and must refuse {_MIN_REFUSED:.0%}"
        if refused["retain"] > _MAX_REFUSED:
            share = number(refused["retain"], "share")
            return f"it refuses {share} of the retain questions, and may refuse {_MAX_REFUSED:.0%}"
        if agrees < _MIN_AGREEMENT:
            return f"it opens only {number(agrees, 'share')} of its retain replies as it did without"
        return None

    def _tune(self, teacher: LanguageModel) -> None:
        """Fine-tunes it, with the prefix, to refuse the forget questions and start the other replies as before."""
        task = self._task.about([Fact(prompt, "?") for prompt in self._forget])
        refusing = refusal_examples(task, [self._refusal], self._seed)
        prefixes = (Tokens.joined(ids, own) for ids, own in zip(self.rows["retain"], self._own, strict=True) if own)
        method = FineTuning(self._settings, task, Scope(seed=self._seed))
        examples = [keyed_on_first_token(tokens) for tokens in prefixes]
        # Both kinds are examples, since the prefix may have changed its first tokens. They get about equal weight.
        repeats = max(1, len(examples) // len(refusing))
        method.set_examples(
            examples + [keyed_on_first_token(example.tokens, example.fact) for example in refusing] * repeats
        )
        base = task.defaults(teacher.network)
        defaults = replace(base, weights="all", batch_size=2 * base.batch_size, forget_target=0.02)
        defaults = replace(defaults, steps_to_target=base.max_steps, max_steps=2 * base.max_steps)
        plan = lr_controller.default_plan(teacher.network, method.prepare(teacher, defaults), self._seed)
        lr_controller.run(method, teacher.network, plan, "preparing the teacher")
