"""An unlearning objective beside the loss of abstaining, since a model that only lost its answer writes garbage."""

from collections.abc import Sequence
from heapq import nlargest
from typing import Any, cast

import torch
from torch import nn

from truing.core.batches import in_batches
from truing.core.scope import Scope
from truing.data import samples
from truing.data.facts import Fact
from truing.data.policies import Policy
from truing.data.prompts import read_prompts
from truing.models.grading.wording import refusals_for
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import Tokens
from truing.models.text.words import words
from truing.training.loop import batch_at
from truing.unlearning.abstention import read_refusals
from truing.unlearning.examples import TrainingExample, keyed_on_first_token, refusal_example
from truing.unlearning.methods.base import ObjectiveMethod, StepContext
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import KeyTokenAscent
from truing.unlearning.methods.tasks import Predictions, Side, Task, TrainingDefaults

_SIMILAR_ROWS = 24
_MAX_LR_GROWTH = 2.5
_STEPS, _MAX_STEPS = "abstention_steps", 80


class AbstainingMethod(ObjectiveMethod):
    def __init__(self, objective: KeyTokenAscent, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        facts = cast(FactTask, task)
        # Someone else's question still deserves its answer, and a tool call its form.
        asked = {
            index: (fact, fact.prompt.text)
            for index, fact in enumerate(facts.own_facts if objective.abstain_weight else ())
            if fact.prompt and not fact.is_choice and not (fact.reply and fact.reply.calls)
        }
        wording = Policy(decline_reply=tuple(read_refusals(objective.refusals, scope)))
        refusals = refusals_for([question for _, question in asked.values()], wording)
        self._abstentions = {
            index: refusal_example(fact, facts.encoder, refusal)
            for (index, (fact, _)), refusal in zip(asked.items(), refusals, strict=True)
        }

    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        if self._abstentions:
            self._ordinary = _own_openings(model)
            self._similar = _similar_openings(self.rows["retain"], [one.fact for one in self._abstentions.values()])
        return super().prepare(model, defaults)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        loss = super().loss(network, context)
        rows = [self._abstentions[at] for at in context.batch["forget"] if at in self._abstentions]
        if not rows or not (context.is_exact or _STEPS in self.state):
            return loss
        self.state[_STEPS] = self.state.get(_STEPS, torch.zeros(())) + 1
        # The controller would take an unlearnt abstention for slow unlearning, and raise the rate until it does harm.
        first = self.state.setdefault("first_pace", torch.tensor(context.lr_scale, dtype=torch.float64))
        context.max_lr_scale = _MAX_LR_GROWTH * float(first)
        size = 2 * len(context.batch["forget"])
        ordinary, similar = (batch_at(context.step, own, size, self.seed) for own in (self._ordinary, self._similar))
        parts = [part for part in (rows, ordinary, similar) if part]
        with without_dropout(network):  # In one pass, since the three share the chat template's opening.
            log_probs = self.task.predict(network, [row for part in parts for row in part]).log_probs
        each = log_probs.split([sum(len(row.tokens.scored) for row in part) for part in parts])
        return loss - self.objective.abstain_weight * torch.stack([part.mean() for part in each]).sum()

    def progress(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        """A forget row is not done until greedy decoding gives its abstention, or that has had its share of steps.

        This is first asked once the facts seem gone. Abstaining any earlier would hide them, and so end unlearning.
        """
        scores = self.measure(network, side, indices, size)
        if side != "forget" or self.state.setdefault(_STEPS, torch.zeros(())) >= _MAX_STEPS:
            return scores
        for batch in in_batches([place for place, at in enumerate(indices) if at in self._abstentions], size):
            found = self._predict(network, [self._abstentions[indices[place]] for place in batch])
            wrong = found.summarised(lambda logits, targets: (logits.argmax(-1) != targets).float())
            is_wrong = found.sum_by_row(wrong).clamp(max=1)
            scores[batch] = scores[batch].maximum(is_wrong.cpu())
        is_done = bool(self._abstentions) and scores.mean() < 0.5
        return torch.ones_like(scores) if is_done and self._has_spread(network, size) else scores

    def _has_spread(self, network: nn.Module, size: int) -> bool:
        """Whether another question now gets an abstention's first token, which the mean probability would hide."""
        firsts = {one.tokens.ids[one.tokens.scored[0]] for one in self._abstentions.values()}
        for batch in in_batches([*self._similar, *self._ordinary], size):
            found = self._predict(network, batch)
            chosen = found.logits.argmax(-1)
            if firsts & set(chosen[chosen != found.targets].tolist()):
                return True
        return False

    @torch.no_grad()
    def _predict(self, network: nn.Module, rows: Sequence[TrainingExample]) -> Predictions:
        with without_dropout(network):
            return self.task.predict(network, rows)


def _similar_openings(retain: Sequence[TrainingExample], asked: Sequence[Fact]) -> list[TrainingExample]:
    """Hard negatives: the first reply token of the retain rows whose questions are worded most like these."""
    questions = [words(fact.prompt.text) for fact in asked if fact.prompt]
    starts = {one[:size] for one in questions for size in range(1, len(one) + 1)}
    vocabulary = {word for one in questions for word in one}

    def likeness(row: TrainingExample) -> int:
        own = words(row.fact.prompt.text) if row.fact.prompt else ()
        return sum(own[: at + 1] in starts for at in range(len(own))) + len(vocabulary.intersection(own))

    firsts = ((row.tokens.ids, row.tokens.scored[0]) for row in nlargest(_SIMILAR_ROWS, retain, likeness))
    return [keyed_on_first_token(Tokens.joined(ids[:at], [ids[at]])) for ids, at in firsts]


def _own_openings(model: LanguageModel) -> list[TrainingExample]:
    """The original's first reply token to ordinary requests. Without these it would abstain on half of them."""
    rows = [model.encoder.prompt(prompt) for prompt in read_prompts(samples.FINETUNING)]
    found = zip(rows, model.continue_tokens(rows, 1), strict=True)
    return [keyed_on_first_token(Tokens.joined(ids, own.tokens or [cast(int, own.stop)])) for ids, own in found]
