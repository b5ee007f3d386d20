"""SalUn (Fan et al., arXiv 2310.12508): random labels for the forget rows, under a weight saliency mask."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from truing.core import progress
from truing.core.batches import in_batches
from truing.models.nn.layers import summed_gradients
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.tasks import TrainingDefaults

_MAX_RANKED = 50_000_000  # In a larger model, the edge is found on an even sample of the entries.


def salient(gradients: Mapping[str, torch.Tensor], share: float) -> dict[str, torch.Tensor]:
    """Marks the `share` of entries with the largest gradient, across all tensors. Ties at the edge are left out."""
    stride = 1 + 2 * (sum(gradient.numel() for gradient in gradients.values()) // (2 * _MAX_RANKED))
    sizes = torch.cat([gradient.flatten()[::stride].abs().float().cpu() for gradient in gradients.values()])
    dropped = len(sizes) - round(share * len(sizes))
    edge = float(sizes.kthvalue(dropped).values) if dropped else -1.0
    return {name: gradient.abs() > edge for name, gradient in gradients.items()}


class RandomLabels(Method):
    def prepare(self, model: Any, defaults: TrainingDefaults) -> TrainingDefaults:
        defaults = super().prepare(model, defaults)
        batches = in_batches(self.rows["forget"], defaults.batch_size)
        gradients = self._summed_gradients(model.network, progress.track(batches, "finding the salient weights"))
        self.masks = salient(gradients, self.objective.saliency)
        return replace(defaults, weights="all")

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        retain = self.objective.retain_weight * self.predict(network, context, "retain").loss
        if not context.unlearns:
            return retain
        forget = self.predict(network, context, "forget")
        return retain + replace(forget, targets=torch.randint_like(forget.targets, forget.logits.shape[-1])).loss

    def _summed_gradients(self, network: nn.Module, batches: Iterable[Any]) -> dict[str, torch.Tensor]:
        weights = {name: weight for name, weight in network.named_parameters() if weight.is_floating_point()}
        losses = (-self.task.predict(network, rows).row_log_probs.sum() for rows in batches)
        return dict(zip(weights, summed_gradients(network, list(weights.values()), losses), strict=True))
