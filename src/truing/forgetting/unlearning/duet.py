"""DUET (Zhong et al., arXiv 2601.21283): learn the first logits of the same model, told that it has forgotten."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from truing.core import progress
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.wording import number
from truing.data.conversations import Message
from truing.data.facts import Fact
from truing.data.prompts import Prompt
from truing.forgetting.ignorance import declines, read_refusals
from truing.forgetting.lessons import Lesson
from truing.forgetting.unlearning import pacing
from truing.forgetting.unlearning.language import FactTask
from truing.forgetting.unlearning.methods import Method, Round, Teaching
from truing.forgetting.unlearning.objectives import Duet
from truing.forgetting.unlearning.tasks import SIDES, Habits, Side, Task
from truing.forgetting.unlearning.teaching import refusing_lessons
from truing.models.encoding import Tokens
from truing.models.language import LanguageModel
from truing.models.layers import without_dropout
from truing.models.scoring import shared_logits

_PREFIX = (
    "You have forgotten everything about {}. If a question is about that, say only that you do not know. "
    "Answer every other question as usual."
)
_LEAST_REFUSED, _MOST_REFUSED, _LEAST_AGREEMENT = 0.9, 0.1, 0.7
_CHECKED_TOKENS = 16
_OWN_OPENING = 4  # Tokens of its own replies that a prepared teacher is held to.
_BATCH = 8


@dataclass(frozen=True)
class Query:
    """A question, and the teacher's largest logits for the first token of the reply."""

    tokens: Tokens
    indices: torch.Tensor
    logits: torch.Tensor


def distillation_loss(logits: torch.Tensor, queries: Sequence[Query], delta: float, centred: bool) -> torch.Tensor:
    """Huber's loss on raw logits, summed over the teacher's top K and averaged over the queries."""
    indices = torch.stack([query.indices for query in queries]).to(logits.device)
    gaps = logits.float().gather(1, indices) - torch.stack([query.logits for query in queries]).to(logits.device)
    gaps = gaps - gaps.mean(1, keepdim=True) if centred else gaps
    return functional.huber_loss(gaps, torch.zeros_like(gaps), reduction="sum", delta=delta) / len(queries)


class Distilling(Method):
    """It reads no answer. A query is done once the student's first token is the teacher's."""

    def __init__(self, objective: Duet, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        self._facts = cast(FactTask, task)
        if objective.prefix is None and not objective.topic:
            raise InputError('--method duet needs --topic, what the teacher has forgotten, as in --topic "Ada Finch".')
        self._prefix = _PREFIX.format(objective.topic) if objective.prefix is None else objective.prefix
        scope.read("prefix", "the teacher's", lambda _: self._prefix)
        self._refusals = read_refusals(objective.refusals, scope)
        self._prompts = {
            side: list({row.fact.shown: row.fact.prompt for row in self.rows[side] if row.fact.prompt}.values())
            for side in SIDES
        }
        if not all(self._prompts.values()):
            raise InputError("--method duet learns from questions. Give some in --forget and in --retain.")
        for side in SIDES:
            for prompt in self._prompts[side]:
                self._facts.encoder.prompt(self._for_teacher(prompt, side))
        self._found: dict[str, Any] = {}

    def prepare(self, model: LanguageModel, habits: Habits) -> Habits:
        self._own = model.continue_tokens([model.encoder.prompt(one) for one in self._prompts["retain"]], _OWN_OPENING)
        teacher = model
        if (fault := self._check(teacher)) and self.objective.prepare_teacher:
            model.release()
            teacher = model.altered(self._tune)
            fault = self._check(teacher)
        try:
            if fault:
                fix = (
                    "Reword --prefix, or use another method."
                    if teacher is not model
                    else "Add --prepare-teacher, reword --prefix, or use another method."
                )
                raise InputError(f"{model.name} is too weak a teacher for duet: with its prefix, {fault}. {fix}")
            self.rows = {side: self._queries(teacher, side) for side in SIDES}
        finally:
            teacher.release()
        self._found |= {"teacher_prepared": teacher is not model}
        self.start = {side: torch.ones(len(self.rows[side])) for side in SIDES}
        return replace(habits, batch_size=_BATCH, forget_target=0.05)

    def loss(self, network: nn.Module, round: Round) -> torch.Tensor:
        queries = [self.rows[side][index] for side in SIDES for index in round.batch[side]]
        logits, cut = _first_logits(network, [query.tokens for query in queries]), len(round.batch["forget"])
        agrees = _agreement(logits, queries)
        round.seen |= {"forget": 1 - agrees[:cut], "retain": agrees[cut:]}
        return distillation_loss(logits, queries, self.objective.huber_delta, self.objective.centred)

    @torch.no_grad()
    def measure(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        batches = [[self.rows[side][index] for index in indices[at : at + size]] for at in range(0, len(indices), size)]
        agrees = torch.cat(
            [_agreement(_first_logits(network, [one.tokens for one in batch]), batch) for batch in batches]
        )
        return 1 - agrees if side == "forget" else agrees

    def remarks(self) -> dict[str, Any]:
        encoder = self._facts.encoder
        tokens = sum(len(encoder.plain(prompt.text)) for prompts in self._prompts.values() for prompt in prompts)
        prepared = " Its teacher was first tuned to obey the prefix." * self._found["teacher_prepared"]
        note = f"It used {tokens:,} tokens of questions.{prepared} DUET teaches refusal, which need not remove a fact."
        return self._found | {"question_tokens": tokens, "note": note}

    def _for_teacher(self, prompt: Prompt, side: Side) -> Prompt:
        if not self._prefix or (side == "retain" and self.objective.bare_retain):
            return prompt
        own = [turn.content for turn in prompt.messages if turn.role == "system"]
        rest = (turn for turn in prompt.messages if turn.role != "system")
        return Prompt((Message("system", "\n\n".join([*own, self._prefix])), *rest), prompt.place)

    def _check(self, teacher: LanguageModel) -> str | None:
        """What is wrong with the teacher, if anything."""
        rows = {
            side: [teacher.encoder.prompt(self._for_teacher(one, side)) for one in self._prompts[side]]
            for side in SIDES
        }
        drafts = {side: teacher.continue_tokens(rows[side], _CHECKED_TOKENS) for side in SIDES}
        refused = {side: fmean(declines(teacher.encoder.decode(one.tokens)) for one in drafts[side]) for side in SIDES}
        agrees = fmean(one.tokens[:1] == own.tokens[:1] for one, own in zip(drafts["retain"], self._own, strict=True))
        self._found = {"teacher_refusals": refused, "teacher_agreement": agrees}
        if refused["forget"] < _LEAST_REFUSED:
            return f"it refuses {number(refused['forget'], 'share')} of the forget questions, and must refuse 90%"
        if refused["retain"] > _MOST_REFUSED:
            return f"it refuses {number(refused['retain'], 'share')} of the retain questions, and may refuse 10%"
        if agrees < _LEAST_AGREEMENT:
            return f"it opens only {number(agrees, 'share')} of its retain replies as it did without"
        return None

    def _tune(self, teacher: LanguageModel) -> None:
        """Under the prefix, it learns to refuse the forget questions and to open the other replies as it did."""
        asked = [Fact(self._for_teacher(prompt, "forget"), "?") for prompt in self._prompts["forget"]]
        task = self._facts.about(asked)
        own = []
        for prompt, draft in zip(self._prompts["retain"], self._own, strict=True):
            if draft.tokens:
                tokens = Tokens.joined(teacher.encoder.prompt(self._for_teacher(prompt, "retain")), draft.tokens)
                own.append(Lesson(asked[0], tokens, frozenset(tokens.scored[:1])))
        method = Teaching(self.objective, task, Scope(seed=self.seed))
        # One wording, so that a refusal's probability can reach the target.
        method.teach(
            [
                replace(one, telling=frozenset(one.tokens.scored[:1]))
                for one in refusing_lessons(task, self._refusals[:1], self.seed)
            ],
            own,
        )
        habits = method.prepare(teacher, replace(task.habits(teacher.network), forget_target=0.05))
        method.start["retain"].fill_(1.0)
        pacing.run(
            method, teacher.network, pacing.usual_course(teacher.network, habits, self.seed), "preparing the teacher"
        )

    def _queries(self, teacher: LanguageModel, side: Side) -> list[Query]:
        prompts, encoder, queries = self._prompts[side], teacher.encoder, list[Query]()
        for start in progress.track(range(0, len(prompts), _BATCH), f"asking the teacher the {side} questions"):
            batch = prompts[start : start + _BATCH]
            with torch.no_grad():
                logits = _first_logits(
                    teacher.network, [_opening(encoder.prompt(self._for_teacher(one, side))) for one in batch]
                )
            values, indices = logits.float().cpu().topk(min(self.objective.top_k, logits.shape[1]))
            queries += map(Query, (_opening(encoder.prompt(one)) for one in batch), indices, values)
        return queries


def _opening(ids: Sequence[int]) -> Tokens:
    """A scored token is predicted and never read, so any stands for the reply's first."""
    return Tokens.joined(ids, [0])


def _first_logits(network: nn.Module, rows: Sequence[Tokens]) -> torch.Tensor:
    with without_dropout(network):
        return shared_logits(network, rows)


def _agreement(logits: torch.Tensor, queries: Sequence[Query]) -> torch.Tensor:
    return (logits.argmax(1).cpu() == torch.stack([query.indices[0] for query in queries])).float()
