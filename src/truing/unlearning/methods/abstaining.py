"""An unlearning objective beside the loss of abstaining, since a model that only lost its answer writes garbage."""

from collections.abc import Sequence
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
from truing.training.loop import batch_at
from truing.unlearning.abstention import read_refusals
from truing.unlearning.examples import TrainingExample, refusal_example
from truing.unlearning.methods.base import ObjectiveMethod, StepContext
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import KeyTokenAscent
from truing.unlearning.methods.tasks import Side, Task, TrainingDefaults

_OPENING_TOKENS = 4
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
        return super().prepare(model, defaults)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        loss = super().loss(network, context)
        rows = [self._abstentions[at] for at in context.batch["forget"] if at in self._abstentions]
        if not rows or not (context.is_exact or _STEPS in self.state):
            return loss
        self.state[_STEPS] = self.state.get(_STEPS, torch.zeros(())) + 1
        ordinary = batch_at(context.step, self._ordinary, len(context.batch["forget"]), self.seed)
        with without_dropout(network):
            abstaining, answering = (self.task.predict(network, part).loss for part in (rows, ordinary))
        return loss + self.objective.abstain_weight * (abstaining + answering)

    def progress(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        """A forget row is not done until greedy decoding gives its abstention, or that has had its share of steps.

        This is first asked once the facts seem gone. Abstaining any earlier would hide them, and so end unlearning.
        """
        scores = self.measure(network, side, indices, size)
        if side != "forget" or self.state.setdefault(_STEPS, torch.zeros(())) >= _MAX_STEPS:
            return scores
        for batch in in_batches([place for place, at in enumerate(indices) if at in self._abstentions], size):
            with torch.no_grad(), without_dropout(network):
                found = self.task.predict(network, [self._abstentions[indices[place]] for place in batch])
            is_wrong = found.sum_by_row((found.logits.argmax(-1) != found.targets).float()).clamp(max=1)
            scores[batch] = scores[batch].maximum(is_wrong.cpu())
        return scores


def _own_openings(model: LanguageModel) -> list[TrainingExample]:
    """How the original begins its replies to ordinary requests. Without these it would abstain on half of them."""
    rows = [model.encoder.prompt(prompt) for prompt in read_prompts(samples.FINETUNING)]
    found = zip(rows, model.continue_tokens(rows, _OPENING_TOKENS), strict=True)
    openings = (Tokens.joined(ids, own.tokens or [own.stop]) for ids, own in found)
    return [TrainingExample(Fact(None, ""), tokens, frozenset(tokens.scored)) for tokens in openings]
