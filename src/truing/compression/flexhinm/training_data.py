"""The training data and the loss of gradual pruning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from truing.compression.pruning import Prunable
from truing.compression.settings import Prune
from truing.core.dispatch import by_capability
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.settings import source_name
from truing.core.subjects import Capability, Work
from truing.data.conversations import COLUMNS
from truing.data.documents import read_documents
from truing.data.held_out import hold_out_rows
from truing.data.labelled import Labelled, read_labelled
from truing.data.records import read_records
from truing.models.classifiers.labels import class_numbers
from truing.models.classifiers.model import Classifier
from truing.models.language.model import LanguageModel
from truing.training.finetune import training_rows
from truing.training.objectives import next_token_loss

_TEXT_BATCH_SIZE, _CLASSIFIER_BATCH_SIZE = 8, 32


@dataclass(frozen=True)
class TrainingData:
    rows: Sequence[Any]
    batch_size: int
    loss: Callable[[Any, nn.Module, list[Any]], torch.Tensor]
    """Takes a model, its network as it is being trained, and a batch."""
    work: Work


def read_training_data(settings: Prune, batches: int, model: Prunable, scope: Scope) -> TrainingData:
    read = by_capability({Capability.CLASSIFY: _of_classifier, Capability.GENERATE: _of_language_model}, model)
    return read(settings, batches, model, scope)


def _of_language_model(settings: Prune, batches: int, model: LanguageModel, scope: Scope) -> TrainingData:
    size = settings.training_batch or _TEXT_BATCH_SIZE
    documents = scope.read("data", settings.data, read_documents)
    records = read_records(settings.data, COLUMNS)
    unseen = {records[at].place for at in hold_out_rows(records, scope, also_unique=True)}
    documents = scope.shuffled(one for one in documents if one.place not in unseen)[: batches * size]
    scope.hold_out(document.text for document in documents)
    rows, work = training_rows(documents, batches * size, str(source_name(settings.data)), model)
    return TrainingData(rows, size, lambda _, network, batch: next_token_loss(network, batch), work)


def _of_classifier(settings: Prune, batches: int, model: Classifier, scope: Scope) -> TrainingData:
    if model.is_multi_label:
        raise InputError(f"{model.name} gives a row several labels, and --gradual trains on one. Prune it in one shot.")
    size = settings.training_batch or _CLASSIFIER_BATCH_SIZE
    rows = scope.read("data", settings.data, partial(read_labelled, label=settings.label, inputs=settings.inputs))
    numbers = class_numbers(rows, model, scope.note)
    rows = scope.shuffled(rows)[: batches * size]
    scope.hold_out(row.text for row in rows)

    def loss(copy: Classifier, network: nn.Module, batch: list[Labelled]) -> torch.Tensor:
        logits = copy.forward(network, [row.input for row in batch]).float()
        return functional.cross_entropy(
            logits, torch.tensor([numbers[row.label] for row in batch], device=logits.device)
        )

    return TrainingData(rows, size, loss, Work(trained_tokens=batches * size * model.tokens(rows[0].input)))
