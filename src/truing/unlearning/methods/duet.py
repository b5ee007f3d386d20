"""DUET (Zhong et al., arXiv 2601.21283): distils first-token logits from the model prompted to have forgotten."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from truing.core import progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.models.backends.transformers.inference.scoring import shared_logits
from truing.models.language.model import LanguageModel
from truing.models.nn.layers import without_dropout
from truing.models.text.tokenization import Tokens
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.duet_teacher import Teacher
from truing.unlearning.methods.language_task import FactTask
from truing.unlearning.methods.settings import Duet
from truing.unlearning.methods.tasks import SIDES, Side, Task, TrainingDefaults

_BATCH = 8
_FORGET_TARGET = 0.05  # The share of the forget questions whose first token may still differ from the teacher's.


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


class Distillation(Method):
    """It reads no answer. A query is done once the student's first token is the teacher's."""

    def __init__(self, objective: Duet, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        facts = cast(FactTask, task)
        self._encoder = facts.encoder
        asked = {
            side: {row.fact.shown: row.fact.prompt for row in self.rows[side] if row.fact.prompt} for side in SIDES
        }
        if not all(asked.values()):
            raise InputError("--method duet learns from questions. Give some in --forget and in --retain.")
        self._prompts = {side: list(asked[side].values()) for side in SIDES}
        self._teacher = Teacher(objective, facts, self._prompts, scope)

    def prepare(self, model: LanguageModel, defaults: TrainingDefaults) -> TrainingDefaults:
        with self._teacher.verified(model) as teacher:
            self.rows = {side: self._queries(teacher, side) for side in SIDES}
        self.start = {side: torch.ones(len(self.rows[side])) for side in SIDES}
        return replace(defaults, batch_size=_BATCH, forget_target=_FORGET_TARGET)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        queries = [self.rows[side][index] for side in SIDES for index in context.batch[side]]
        logits, cut = _first_logits(network, [query.tokens for query in queries]), len(context.batch["forget"])
        agrees = _agreement(logits, queries)
        context.seen |= {"forget": 1 - agrees[:cut], "retain": agrees[cut:]}
        return distillation_loss(logits, queries, self.objective.huber_delta, self.objective.centred)

    @torch.no_grad()
    def measure(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        batches = in_batches([self.rows[side][index] for index in indices], size)
        agrees = torch.cat([_agreement(_first_logits(network, [one.tokens for one in rows]), rows) for rows in batches])
        return 1 - agrees if side == "forget" else agrees

    def extra_details(self) -> dict[str, Any]:
        tokens = sum(len(self._encoder.plain(one.text)) for prompts in self._prompts.values() for one in prompts)
        prepared = " Its teacher was first tuned to obey the prefix." * self._teacher.figures["teacher_prepared"]
        note = f"It used {tokens:,} tokens of questions.{prepared} DUET teaches refusal, which need not remove a fact."
        return self._teacher.figures | {"question_tokens": tokens, "note": note}

    @torch.no_grad()
    def _queries(self, teacher: LanguageModel, side: Side) -> list[Query]:
        pairs, queries = list(zip(self._teacher.rows[side], self._prompts[side], strict=True)), list[Query]()
        for batch in progress.track(in_batches(pairs, _BATCH), f"asking the teacher the {side} questions"):
            logits = _first_logits(teacher.network, [_first_position(prefixed) for prefixed, _ in batch])
            values, indices = logits.float().cpu().topk(min(self.objective.top_k, logits.shape[1]))
            unprefixed = (_first_position(self._encoder.prompt(prompt)) for _, prompt in batch)
            queries += map(Query, unprefixed, indices, values)
        return queries


def _first_position(ids: Sequence[int]) -> Tokens:
    """A scored token is predicted and never read, so any stands for the reply's first."""
    return Tokens.joined(ids, [0])


def _first_logits(network: nn.Module, rows: Sequence[Tokens]) -> torch.Tensor:
    with without_dropout(network):
        return shared_logits(network, rows)


def _agreement(logits: torch.Tensor, queries: Sequence[Query]) -> torch.Tensor:
    return (logits.argmax(1).cpu() == torch.stack([query.indices[0] for query in queries])).float()
