"""DUET's teacher: the model under a prefix that says it has forgotten. It is checked before anything learns from it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.subjects import Transform
from truing.core.wording import number
from truing.data.conversations import Message
from truing.data.facts import Fact
from truing.data.prompts import Prompt
from truing.models.language.model import LanguageModel
from truing.models.text.tokenization import Tokens
from truing.unlearning.abstention import declines, read_refusals
from truing.unlearning.examples import TrainingExample
from truing.unlearning.methods import lr_controller
from truing.unlearning.methods.base import Teaching
from truing.unlearning.methods.baselines import refusing_lessons
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Duet
from truing.unlearning.methods.tasks import Side

_PREFIX = (
    "You have forgotten everything about {}. If a question is about that, say only that you do not know. "
    "Answer every other question as usual."
)
_LEAST_REFUSED, _MOST_REFUSED, _LEAST_AGREEMENT = 0.9, 0.1, 0.7
_CHECKED_TOKENS = 16


class Teacher:
    def __init__(self, settings: Duet, task: FactTask, prompts: Mapping[Side, Sequence[Prompt]], scope: Scope) -> None:
        if settings.prefix is None and not settings.topic:
            raise InputError('--method duet needs --topic, what the teacher has forgotten, as in --topic "Ada Finch".')
        self._settings, self._task, self._seed = settings, task, scope.seed
        self._prefix = _PREFIX.format(settings.topic) if settings.prefix is None else settings.prefix
        scope.read("prefix", "the teacher's", lambda _: self._prefix)
        self._refusal = read_refusals(settings.refusals, scope)[0]
        self._bare_retain = [task.encoder.prompt(prompt) for prompt in prompts["retain"]]
        self._forget = [self._prefixed(prompt, "forget") for prompt in prompts["forget"]]
        self.rows = {
            side: [task.encoder.prompt(self._prefixed(one, side)) for one in prompts[side]] for side in prompts
        }
        """The tokens that it reads for each prompt."""
        self.figures: dict[str, Any] = {}

    @contextmanager
    def obeying(self, model: LanguageModel) -> Iterator[LanguageModel]:
        """The model itself if it obeys its prefix, or else a copy that was tuned to."""
        self._own = [draft.tokens for draft in model.continue_tokens(self._bare_retain, _CHECKED_TOKENS)]
        teacher, fault = model, self._fault(model)
        try:
            if fault and self._settings.prepare_teacher:
                model.release()
                fault = self._fault(teacher := model.transformed(Transform("teacher", self._tune)).load())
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

    def _fault(self, teacher: LanguageModel) -> str | None:
        drafts = {side: teacher.continue_tokens(rows, _CHECKED_TOKENS) for side, rows in self.rows.items()}
        refused = {side: fmean(declines(teacher.as_reply(one).text) for one in drafts[side]) for side in drafts}
        agrees = fmean(one.tokens[:1] == own[:1] for one, own in zip(drafts["retain"], self._own, strict=True))
        self.figures = {"teacher_refusals": refused, "teacher_agreement": agrees}
        if refused["forget"] < _LEAST_REFUSED:
            share = number(refused["forget"], "share")
            return f"it refuses {share} of the forget questions, and must refuse {_LEAST_REFUSED:.0%}"
        if refused["retain"] > _MOST_REFUSED:
            share = number(refused["retain"], "share")
            return f"it refuses {share} of the retain questions, and may refuse {_MOST_REFUSED:.0%}"
        if agrees < _LEAST_AGREEMENT:
            return f"it opens only {number(agrees, 'share')} of its retain replies as it did without"
        return None

    def _tune(self, teacher: LanguageModel) -> None:
        """Under the prefix, it learns to refuse the forget questions and to open the other replies as it did."""
        task = self._task.about([Fact(prompt, "?") for prompt in self._forget])
        refusing = refusing_lessons(task, [self._refusal], self._seed)
        openings = (Tokens.joined(ids, own) for ids, own in zip(self.rows["retain"], self._own, strict=True) if own)
        method = Teaching(self._settings, task, Scope(seed=self._seed))
        lessons = [_first_token_tells(Fact(None, ""), tokens) for tokens in openings]
        # Both kinds are lessons, since the prefix may have changed its openings. They get about equal weight.
        repeats = max(1, len(lessons) // len(refusing))
        method.teach(lessons + [_first_token_tells(lesson.fact, lesson.tokens) for lesson in refusing] * repeats)
        usual = task.defaults(teacher.network)
        defaults = replace(usual, weights="all", batch_size=2 * usual.batch_size, forget_target=0.02)
        defaults = replace(defaults, steps_to_target=usual.max_steps, max_steps=2 * usual.max_steps)
        course = lr_controller.default_plan(teacher.network, method.prepare(teacher, defaults), self._seed)
        lr_controller.run(method, teacher.network, course, "preparing the teacher")


def _first_token_tells(fact: Fact, tokens: Tokens) -> TrainingExample:
    return TrainingExample(fact, tokens, frozenset(tokens.scored[:1]))
