"""The unlearning task of a classifier, on labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.core.wording import number
from truing.data.labelled import Labelled
from truing.models.classifiers.model import Classifier
from truing.models.nn.data_parallel import split_forward_many
from truing.unlearning.classifiers.scores import expected_accuracy
from truing.unlearning.classifiers.splits import goal_of, read_splits
from truing.unlearning.methods.tasks import NO_RETAIN_ROWS, Predictions, Side, TrainingDefaults
from truing.unlearning.settings import Forget

_FORGET_TARGETS = {"classes": 0.005, "group": 0.10}
_TARGET_DECAY = {"classes": 0.4, "group": 0.4, "rows": 0.97}  # Single rows can be forgotten too well.
_RETAIN_TARGETS = {"classes": 0.99, "group": 0.99, "rows": 0.998}
_BATCH = 32
_MIN_STEPS = 400
_MAX_EPOCHS = 10
_MAX_ROWS_EVALUATED_EACH_STEP = 256


@dataclass(frozen=True)
class Classified(Predictions):
    features: torch.Tensor | None = None


class ClassTask:
    methods_to_try: Sequence[str] = ("ugradsl", "npo", "salun")

    def __init__(self, settings: Forget, model: Classifier, scope: Scope, _answers: bool) -> None:
        splits = read_splits(settings, scope)
        if not splits.retain:
            raise InputError(NO_RETAIN_ROWS)
        self._model, self._goal = model, goal_of(splits, settings.removal, model, scope)
        self.forget: Sequence[Labelled] = scope.shuffled({row.id: row for row in splits.forget}.values())
        self.retain: Sequence[Labelled] = scope.shuffled({row.id: row for row in splits.retain}.values())
        self.class_count: int | None = model.class_count(self.forget[0].input)
        self.tokens_per_row = model.tokens(self.forget[0].input)
        self._target = (
            _FORGET_TARGETS.get(self._goal.kind) if settings.forget_target is None else settings.forget_target
        )
        self._unseen: Sequence[Labelled] = ()
        if self._target is None and settings.steps is None and settings.method != "retrain":
            # Half of the test rows set the target, and verification has the other half to itself.
            self._unseen = scope.shuffled(splits.most_alike(splits.test))[::2]
            if len(self._unseen) < 2:
                raise InputError(
                    "Single rows are forgotten once the model does no better on them than on rows that it never saw. "
                    "Give such rows with --holdout, or their accuracy with --forget-target."
                )
            scope.hold_out(row.text for row in self._unseen)

    def defaults(self, network: nn.Module) -> TrainingDefaults:
        if self._unseen:
            own, unseen = (np.array(self._classes(rows)) for rows in (self.forget, self._unseen))
            self._target = expected_accuracy(own, unseen, self._right(self._unseen), self._goal.classes)
        epoch_steps = len(self.retain) // _BATCH
        return TrainingDefaults(
            "all",
            "adamw" if self._model.modality else "sgd",
            _BATCH,
            forget_target=self._target or 0.0,
            retain_target=_RETAIN_TARGETS[self._goal.kind],
            max_steps=max(_MIN_STEPS, 2 * epoch_steps, _MAX_EPOCHS * len(self.forget) // _BATCH),
            eval_batch_size=self._model.batch_size,
            target_decay=_TARGET_DECAY[self._goal.kind],
            evaluates_each_step=len(self.forget) <= _MAX_ROWS_EVALUATED_EACH_STEP,
        )

    def predict(self, network: nn.Module, rows: Sequence[Labelled]) -> Predictions:
        logits, features = split_forward_many(partial(self._model.with_features, network), [row.input for row in rows])
        targets = torch.tensor(self._classes(rows), device=logits.device)
        numbers = torch.arange(len(rows), device=logits.device)
        return Classified(logits, targets, numbers, torch.ones_like(targets, dtype=torch.bool), features=features)

    def known(self, predictions: Predictions, side: Side) -> torch.Tensor:
        return (predictions.logits.argmax(1) == predictions.targets).float()

    def refuse_other_inputs(self, model: Any, option: str) -> None:
        own, example = self._model, self.retain[0].input
        is_alike = isinstance(model, Classifier) and model.modality == own.modality
        if not is_alike or model.class_count(example) != self.class_count or not own.feed.is_like(model.feed):
            raise InputError(f"{option} must be a classifier with the inputs, classes and device of {own.name}.")

    def refuse_unknown(self, network: nn.Module) -> None:
        accuracy, target = float(self._right(self.forget).mean()), self.defaults(network).forget_target
        if accuracy <= target:
            raise InputError(
                f"{self._model.name} gets {number(accuracy, 'share')} of the forget rows right, and "
                f"{number(target, 'share')} counts as forgotten, so there is nothing to aim at. Check that it was "
                "trained on them. To remove them all the same, use --method retrain, or a lower --forget-target."
            )

    def _classes(self, rows: Sequence[Labelled]) -> list[int]:
        return [self._goal.numbers[row.label] for row in rows]

    def _right(self, rows: Sequence[Labelled]) -> np.ndarray:
        """Whether the original model classifies each row correctly."""
        return self._model.logits([row.input for row in rows]).argmax(1).numpy() == self._classes(rows)
