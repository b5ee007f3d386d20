"""The base class of unlearning methods, and the two simplest: minimising an objective, and fine-tuning (SFT)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from truing.core import progress
from truing.core.batches import in_batches
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.models.nn.layers import without_dropout
from truing.training.loop import Update
from truing.unlearning.methods.tasks import SIDES, Predictions, Side, Task, TrainingDefaults

if TYPE_CHECKING:
    from truing.unlearning.methods.settings import Unlearning


@dataclass
class StepContext:
    """One training step: its sampled rows, and the scores and logs that the method fills in."""

    step: int
    batch: Mapping[Side, Sequence[int]]
    unlearns: bool
    """False while the forget target is met, or the retain rows must recover first."""
    is_exact: bool = False
    """Whether the user has fixed the steps, and so gets the published loss with no safeguard of ours."""
    lr_scale: float = 1.0
    """The multiple of the initial learning rate that the controller has set."""
    max_lr_scale: float = math.inf
    """A method may lower this, to cap the multiple of the initial learning rate from the next step on."""
    seen: dict[Side, torch.Tensor] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)


class Method:
    """An objective's implementation. Building one must load no weights."""

    optimizers = 1
    needs_replicas = False
    """As a `Procedure`'s."""
    logs: ClassVar[tuple[str, ...]] = ()
    """The names under which it writes to `StepContext.logged`."""
    driven_by: Side = "forget"
    """The split on which it must finish one epoch before it may stop."""
    recovers_retain = True
    """Whether it has a retain loss to recover with. If not, it stops once the forget target is met."""

    def __init__(self, objective: "Unlearning", task: Task, scope: Scope) -> None:
        self.objective: Any = objective
        self.task = task
        self.seed = scope.seed
        self.rows: dict[Side, Sequence[Any]] = {"forget": task.forget, "retain": task.retain}
        self.state: dict[str, torch.Tensor] = {}
        """State carried between steps, which is saved with each checkpoint."""
        self.masks: Mapping[str, torch.Tensor] | None = None
        self.start: dict[Side, torch.Tensor] = {}
        """`measure` of each row, before any training."""
        self._original_row_log_probs: dict[Side, torch.Tensor] = {}

    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        """Stores what it needs of the original model, which it must leave as it is. It may change the defaults."""
        for side in SIDES:
            known, sums = [torch.zeros(0)], [torch.zeros(0)]
            for rows in progress.track(
                in_batches(self.rows[side], defaults.eval_batch_size), f"scoring the {side} rows"
            ):
                with torch.no_grad(), without_dropout(model.network):
                    predictions = self.task.predict(model.network, rows)
                known.append(self.read(predictions, side).cpu())
                sums.append(predictions.row_log_probs.cpu())
            self.start[side], self._original_row_log_probs[side] = torch.cat(known), torch.cat(sums)
        return defaults

    def starting_point(self, model: Any) -> Any:
        """The subject of which a copy is trained."""
        return model

    def updates(self, network: nn.Module, context: StepContext) -> Iterator[Update]:
        """An update's `pace` multiplies the learning rate that the controller sets."""
        yield Update(lambda: self.loss(network, context))

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        raise NotImplementedError("a method gives either its loss or its updates")

    def predict(self, network: nn.Module, context: StepContext, side: Side) -> Predictions:
        """Without dropout, and with frozen batch statistics, which separate passes would distort."""
        with without_dropout(network):
            predictions = self.task.predict(network, [self.rows[side][index] for index in context.batch[side]])
        sums = self._original_row_log_probs[side][list(context.batch[side])]
        predictions = replace(predictions, original_row_log_probs=sums.to(predictions.targets.device))
        context.seen[side] = self.read(predictions, side).detach()
        return predictions

    def read(self, predictions: Predictions, side: Side) -> torch.Tensor:
        """Each row's score, from 0 to 1. Training lowers that of forget rows, and keeps that of retain rows."""
        return self.task.known(predictions, side)

    def measure(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        with torch.no_grad(), without_dropout(network):
            batches = in_batches([self.rows[side][index] for index in indices], size)
            return torch.cat([self.read(self.task.predict(network, rows), side) for rows in batches]).cpu()

    def progress(self, network: nn.Module, side: Side, indices: Sequence[int], size: int) -> torch.Tensor:
        """The scores that decide when training stops."""
        return self.measure(network, side, indices, size)

    def extra_details(self) -> dict[str, Any]:
        """Entries for the artefact's details. The entry `note` is a sentence for its summary."""
        return {}


class ObjectiveMethod(Method):
    """A weighted sum of the objective's forget term and the retain loss."""

    def __init__(self, objective: "Unlearning", task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        self.recovers_retain = bool(self.objective.retain_weight)
        if not self.objective.forget_weight:
            self.driven_by = "retain"

    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        return replace(super().prepare(model, defaults), weights=self.objective.usual_weights or defaults.weights)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        objective, terms = self.objective, []
        if context.unlearns and objective.forget_weight:
            terms.append(objective.forget_weight * self._forget_term(self.predict(network, context, "forget")))
        if objective.retain_weight:
            terms.append(objective.retain_weight * self.predict(network, context, "retain").loss)
        return torch.stack(terms).sum()

    def _forget_term(self, forget: Predictions) -> torch.Tensor:
        """It may be a plug-in's."""
        term = self.objective.forget_term(forget)
        if not isinstance(term, torch.Tensor) or term.ndim or not term.requires_grad:
            raise InputError(
                f"The forget_term of {self.objective.name} must return a tensor of one number, such as a mean, "
                "that is computed from the logits and not detached."
            )
        return term


class FineTuning(Method):
    """Supervised fine-tuning. Its examples take the forget rows' place, and score 1 until they are learnt."""

    def set_examples(self, examples: Sequence[Any], retain: Sequence[Any] = ()) -> None:
        self.rows = {"forget": examples, "retain": retain}
        self.recovers_retain = bool(retain)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        sides = [side for side in SIDES if self.rows[side] and (context.unlearns or side == "retain")]
        return torch.stack([self.predict(network, context, side).loss for side in sides]).sum()

    def read(self, predictions: Predictions, side: Side) -> torch.Tensor:
        known = self.task.known(predictions, "retain")
        return 1 - known if side == "forget" else known
