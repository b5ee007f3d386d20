"""UGradSL (Di et al., arXiv 2406.07698): ascent on negatively smoothed labels, mixed with descent on retain rows."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from truing.core.errors import InputError
from truing.core.scope import Scope
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.settings import UGradSl
from truing.unlearning.methods.tasks import Task

_NEAREST_SHARE = 0.1
_MAX_LOSS = 20.0


def smoothed_loss(logits: torch.Tensor, targets: torch.Tensor, rates: torch.Tensor | float) -> torch.Tensor:
    """Each row's cross-entropy against (1 - rate) * one-hot + rate / K. PyTorch's own ignores a negative rate."""
    losses = -logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return (1 - rates) * losses.gather(-1, targets[:, None])[:, 0] + rates * losses.mean(-1)


def adaptive_rates(forget: torch.Tensor, retain: torch.Tensor, radius: float | None) -> torch.Tensor:
    """For each forget row, minus the share of the retain rows whose features lie within `radius` of its own."""
    forget, retain = (functional.normalize(features.detach().float(), dim=1) for features in (forget, retain))
    distances = ((1 - forget @ retain.T) / 2).float().clamp(0, 1)
    return -(distances < (distances.quantile(_NEAREST_SHARE) if radius is None else radius)).float().mean(1)


def label_privacy(classes: int, rate: float, learning: float, unlearning: float) -> float | None:
    """The paper's epsilon. None where the weighted loss has no minimum, or gives the other labels nothing."""
    odds = classes / rate * (1 - learning / unlearning) + 1 - classes if rate < 0 < unlearning else 0.0
    return abs(math.log(odds)) if odds > 0 else None


class SmoothedAscent(Method):
    logs = ("smoothing",)

    def __init__(self, objective: UGradSl, task: Task, scope: Scope) -> None:
        super().__init__(objective, task, scope)
        self.driven_by = objective.driven_by
        self.recovers_retain = objective.retain_share > 0
        self._classes = task.class_count
        if objective.smoothing == "adaptive" and self._classes is None:
            raise InputError("--smoothing adaptive compares a classifier's features. Give a rate, such as -1.")
        if objective.smoothing_radius is not None and objective.smoothing != "adaptive":
            raise InputError("--smoothing-radius is for the adaptive rate. Add --smoothing adaptive, or drop it.")

    def loss(self, network: nn.Module, context: StepContext) -> torch.Tensor:
        share, retain = self.objective.retain_share, self.predict(network, context, "retain")
        if not context.unlearns:
            return share * retain.loss
        forget = self.predict(network, context, "forget")
        rates = self._rates(forget, retain)
        context.logged["smoothing"] = float(torch.as_tensor(rates).mean())
        losses = smoothed_loss(forget.logits, forget.targets, rates)
        # The loss has no bound, and rows that are long forgotten would run away with every step.
        is_left = (forget.log_probs > -_MAX_LOSS) | context.is_exact
        return share * retain.loss - (1 - share) * (losses * is_left).mean()

    def extra_details(self) -> dict[str, Any]:
        rate, share = float(self.state["log"][:, -1].nanmean()), self.objective.retain_share
        if self._classes is None or math.isnan(rate):
            return {}
        epsilon = label_privacy(self._classes, rate, share, 1 - share)
        figure = "is not defined" if epsilon is None else f"is {epsilon:.3g}"
        note = (
            f"At the mean smoothing rate of {rate:.2g}, the paper's label-privacy epsilon {figure}. "
            "It describes the minimum of the loss, and is no guarantee about these weights."
        )
        return {"mean_smoothing": rate, "label_privacy_epsilon": epsilon, "note": note}

    def _rates(self, forget: Any, retain: Any) -> torch.Tensor | float:
        if self.objective.smoothing != "adaptive":
            return self.objective.smoothing
        return adaptive_rates(forget.features, retain.features, self.objective.smoothing_radius)
