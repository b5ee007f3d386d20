"""RMU (Li et al., arXiv 2403.03218): steers one block's activations on forget rows to a random direction."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from truing.core import progress
from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.models.backends.transformers.inference.rope import by_scaling
from truing.models.backends.transformers.inference.scoring import scored_logits
from truing.models.nn.data_parallel import split_forward_many
from truing.models.nn.hooks import hooked
from truing.models.nn.layers import find_blocks, without_dropout
from truing.unlearning.examples import TrainingExample
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.language_task import FactTask, predictions_of
from truing.unlearning.methods.settings import Rmu
from truing.unlearning.methods.tasks import Predictions, Side, Task, TrainingDefaults

_MAX_CACHED_ROWS = 1024  # The original's outputs on these are kept, in place of a second model.


class RepresentationMisdirection(Method):
    needs_replicas = True  # Its loss is on a block's outputs, which it takes from behind FSDP's back.

    def __init__(self, objective: Rmu, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        depth = len(find_blocks(cast(FactTask, task).skeleton))
        self._block = (depth - 1) // 2 if objective.steered_block is None else objective.steered_block
        if self._block >= depth:
            raise InputError(f"The model's blocks run from 0 to {depth - 1}. Lower --steered-block.")
        self.rows["retain"] = task.retain[:: 1 + len(task.retain) // _MAX_CACHED_ROWS]

    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        with torch.no_grad():
            rows = progress.track(self.rows["retain"], "reading the retain rows")
            self._cached = [self._run(model.network, [row])[0][0].cpu() for row in rows]
        median_norm = float(torch.cat([outputs.float().norm(dim=-1) for outputs in self._cached]).median())
        direction = torch.rand(self._cached[0].shape[-1], generator=torch.Generator().manual_seed(self.seed))
        self._control_vector = (self.objective.steering or median_norm) * direction / direction.norm()
        return super().prepare(model, defaults)

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        cached = [self._cached[index] for index in context.batch["retain"]]
        loss = self.objective.retain_weight * self._error(network, context, "retain", cached)
        targets = [self._control_vector] * len(context.batch["forget"])
        return loss + self._error(network, context, "forget", targets) if context.unlearns else loss

    def _error(
        self, network: nn.Module, context: StepContext, side: Side, targets: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        def of_each(pairs: Sequence[tuple[int, torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
            outputs, predictions = self._run(network, [self.rows[side][index] for index, _ in pairs])
            gaps = (found.float() - target.to(found.device) for found, (_, target) in zip(outputs, pairs, strict=True))
            return torch.stack([gap.square().mean() for gap in gaps]), self.read(predictions, side).detach()

        errors, context.seen[side] = split_forward_many(of_each, [*zip(context.batch[side], targets, strict=True)])
        return errors.mean()

    def _run(self, network: nn.Module, rows: Sequence[TrainingExample]) -> tuple[list[torch.Tensor], Predictions]:
        """For each row, the block's outputs at the positions that predict its answer."""
        found: list[torch.Tensor] = []
        with hooked(outputs={find_blocks(network)[self._block]: found.append}), without_dropout(network):
            logits = scored_logits(network, [row.tokens for row in rows]).detach()
        groups = zip(by_scaling(network, [row.tokens.scored[-1] for row in rows]), found, strict=True)
        # Gemma 3n stacks several streams of states, the main one first.
        states = {at: one for group, batch in groups for at, one in zip(group, batch.flatten(0, -3), strict=False)}
        outputs = [states[index][[at - 1 for at in row.tokens.scored]] for index, row in enumerate(rows)]
        return outputs, predictions_of(logits, rows)
