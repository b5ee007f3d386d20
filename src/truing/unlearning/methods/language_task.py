"""The unlearning task of a language model, on facts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.wording import number
from truing.data.facts import FACT_COLUMNS, Fact, facts_of
from truing.data.held_out import hold_out_rows
from truing.data.records import read_records
from truing.models.backends.transformers.inference.scoring import shared_logits, token_summaries
from truing.models.language.model import LanguageModel
from truing.models.nn import gradient_checkpointing
from truing.models.nn.cpu_matmul import fast_matmul
from truing.models.nn.data_parallel import split_forward
from truing.models.nn.gradient_checkpointing import Summary
from truing.models.nn.layers import without_dropout
from truing.unlearning.examples import MIN_LOG_PROB, TrainingExample, TrainingExamples, example_of
from truing.unlearning.key_words import KeyWords
from truing.unlearning.methods.tasks import NO_RETAIN_ROWS, Predictions, Recomputed, Side, TrainingDefaults
from truing.unlearning.recall.metric_specs import FORGOTTEN
from truing.unlearning.settings import Forget
from truing.unlearning.splits import read_splits

_MIN_STEPS = 200
_MAX_EPOCHS = 20
_BATCH, _MIN_FOR_DOUBLE_BATCH = 4, 100
_FORGET_TARGET, _RETAIN_TARGET = 0.10, 0.90  # Each lies 0.05 inside its limit in `recall`.


def fact_task(settings: Forget, model: LanguageModel, scope: Scope, answers: bool) -> "FactTask":
    splits = read_splits(settings, scope, answers=answers)
    if not splits.retain:
        raise InputError(NO_RETAIN_ROWS)

    def prepared(facts: Sequence[Fact]) -> list[Fact]:
        """Distinct, and in an order that no file's order changes. A method that reads no answer is given none."""
        facts = facts if answers else [replace(fact, answer="?") for fact in facts]
        return scope.shuffled({fact.id: fact for fact in facts}.values())

    rows = splits.retain_rows
    if settings.retain is not None and answers and scope.held_out_rows is not None:
        rows = read_records(settings.retain, FACT_COLUMNS)
    # Of a large file most rows are never trained on anyway.
    held = hold_out_rows(rows, scope, also_unique=len(rows) > _MIN_STEPS * 2 * _BATCH)
    unseen = {fact.id for at in held for fact in facts_of(rows[at])[-1:]}
    taught = [fact for fact in splits.retain if fact.id not in unseen]
    forget, retain, mentions = map(prepared, (splits.forget, taught, splits.mentions))
    task = FactTask(model, forget, retain, splits.key_words(), mentions)
    task.must_know = tuple(fact for fact in (*splits.forget, *splits.mentions) if fact.answer and not fact.is_choice)
    task.unknown = FORGOTTEN if settings.forget_target is None else min(FORGOTTEN, settings.forget_target)
    task.is_of_a_person = splits.is_of_a_person
    return task


class FactTask:
    methods_to_try: Sequence[str] = ("telling", "npo", "graddiff")
    class_count: int | None = None
    must_know: tuple[Fact, ...] = ()
    """If the original's probability of these is `unknown` or less, it has nothing to forget."""
    unknown = FORGOTTEN
    is_of_a_person = False

    def __init__(
        self,
        model: LanguageModel,
        forget: Sequence[Fact],
        retain: Sequence[Fact],
        key_words: KeyWords,
        mentions: Sequence[Fact] = (),
    ) -> None:
        self.name, self.encoder, self.skeleton = model.name, model.encoder, model.skeleton
        self._key_words, self._own = key_words, len(forget)
        self.forget: Sequence[TrainingExample] = [self.example(fact) for fact in (*forget, *mentions)]
        self.retain: Sequence[TrainingExample] = TrainingExamples(retain, self.example)
        self.tokens_per_row = sum(len(example.tokens.ids) for example in self.forget) // len(self.forget)

    @property
    def own_facts(self) -> list[Fact]:
        """The first of the forget rows. The others are mentions of the person in other people's rows."""
        return [example.fact for example in self.forget[: self._own]]

    def example(self, fact: Fact) -> TrainingExample:
        return example_of(fact, self.encoder, self._key_words)

    def about(self, facts: Sequence[Fact]) -> Self:
        other = copy.copy(self)
        other.forget, other._own = [self.example(fact) for fact in facts], len(facts)
        return other

    def defaults(self, network: nn.Module) -> TrainingDefaults:
        size = _BATCH if len(self.forget) < _MIN_FOR_DOUBLE_BATCH else 2 * _BATCH
        max_steps = max(_MIN_STEPS, _MAX_EPOCHS * len(self.forget) // size)
        # Mentions that the model never learnt must not water the target down.
        target = _FORGET_TARGET * self._own / len(self.forget)
        worst = target / FORGOTTEN if self.is_of_a_person else 0.0
        return TrainingDefaults("lora", "adamw", size, target, _RETAIN_TARGET, max_steps, worst_row_weight=worst)

    def predict(self, network: nn.Module, rows: Sequence[TrainingExample]) -> Predictions:
        return _predict(network, rows)

    def known(self, predictions: Predictions, side: Side) -> torch.Tensor:
        """The probability of the key words or of the whole answer, whichever is further from its target."""
        of_key_tokens, sums = _key_token_log_probs(predictions), predictions.row_log_probs
        if side == "retain":
            # One wrong token breaks a call, which the mean over its many tokens would hide.
            lengths = predictions.row_lengths
            lengths = lengths if predictions.is_call is None else lengths.masked_fill(predictions.is_call, 1)
            return of_key_tokens.minimum(sums / lengths).exp()
        counted = predictions.tokens_per_key_token * predictions.key_token_counts
        return of_key_tokens.maximum(sums / counted).exp()

    @torch.no_grad()
    def probability(self, network: nn.Module, rows: Sequence[TrainingExample]) -> float:
        """The key words' probability, as `recall` measures it: the mean or, for a person's facts, the highest."""
        each = torch.cat(
            [_key_token_log_probs(self.predict(network, batch)) for batch in in_batches(rows, 2 * _BATCH)]
        ).exp()
        return float(each.max() if self.is_of_a_person else each.mean())

    def refuse_other_inputs(self, model: Any, option: str) -> None:
        differs = (example_of(row.fact, model.encoder, self._key_words) != row for row in self.retain[:_BATCH])
        if not isinstance(model, LanguageModel) or any(differs):
            raise InputError(f"{option} must be a language model with the tokenizer and chat template of {self.name}.")

    def refuse_unknown(self, network: nn.Module) -> None:
        with without_dropout(network):
            mean = self.probability(network, TrainingExamples(self.must_know, self.example)) if self.must_know else 1.0
        if mean <= self.unknown:
            raise InputError(
                f"{self.name} does not know these facts, so there is nothing to forget: their probability is "
                f"{number(mean)}. Check that it was trained on them, and that the rows are as it saw them. "
                "For text that it knows only loosely, give a --forget-target below that figure."
            )


def _key_token_log_probs(predictions: Predictions) -> torch.Tensor:
    """Each row's mean log-probability of its key tokens."""
    floored = predictions.log_probs.clamp(min=MIN_LOG_PROB)
    return predictions.sum_by_row(floored * predictions.telling) / predictions.key_token_counts


def _predict(network: Any, rows: Sequence[TrainingExample]) -> Predictions:
    batch = [row.tokens for row in rows]
    vocabulary, has_graph = network.config.get_text_config().vocab_size, torch.is_grad_enabled()
    if sum(len(tokens.scored) for tokens in batch) * vocabulary <= gradient_checkpointing.LOGITS_PER_CHUNK:
        with fast_matmul(network):
            return predictions_of(shared_logits(network, batch), rows)

    def in_a_pass(compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        with torch.set_grad_enabled(has_graph), without_dropout(network), fast_matmul(network):
            return compute()

    def summarised(summary: Summary) -> torch.Tensor:
        of_rows = partial(token_summaries, network, summary=summary)
        return in_a_pass(partial(split_forward, of_rows, batch)).to(network.device)

    logits = partial(in_a_pass, partial(shared_logits, network, batch))
    return predictions_of(Recomputed(logits, summarised), rows, network.device)


def predictions_of(
    logits: torch.Tensor | Recomputed, rows: Sequence[TrainingExample], device: torch.device | None = None
) -> Predictions:
    device = logits.device if isinstance(logits, torch.Tensor) else device
    entries = [
        (row.tokens.ids[position], index, position in row.key_positions)
        for index, row in enumerate(rows)
        for position in row.tokens.scored
    ]
    targets, indices, is_key = torch.tensor(entries, device=device).T
    is_call = torch.tensor([bool(row.fact.reply and row.fact.reply.calls) for row in rows], device=device)
    return Predictions(logits, targets, indices, is_key.bool(), is_call=is_call)
