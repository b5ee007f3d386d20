"""OFMU (Asif and Amiri, arXiv 2509.22483): bilevel optimisation, with forgetting inner and retention outer."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from truing.models.nn.data_parallel import whole_gradient
from truing.training.loop import Update
from truing.unlearning.methods.base import Method, StepContext
from truing.unlearning.methods.tasks import Predictions

_DEFAULT_SIMILARITY_WEIGHT = 0.1
# On memorised rows the forget gradient is near zero, and the cosine's, which grows as its inverse, would swamp it.
_MIN_LOSS_FOR_SIMILARITY = 0.5
_MAX_PENALTY_GROWTH = 100  # A minimum of the forget loss is stationary too, so a large penalty restores the memory.
_EPSILON = 1e-12

Gradient = Sequence[torch.Tensor]


def dot(first: Gradient, second: Gradient) -> torch.Tensor:
    products = ((one * other).sum() for one, other in zip(first, second, strict=True))
    return torch.stack([product.to(first[0].device) for product in products]).sum()


def similarity(first: Gradient, second: Gradient) -> torch.Tensor:
    return dot(first, second) / ((dot(first, first) + _EPSILON).sqrt() * (dot(second, second) + _EPSILON).sqrt())


class BilevelOptimization(Method):
    """Each inner and each outer update is one step of the loop, so a round takes `inner_steps + 1` of them."""

    optimizers = 2
    needs_replicas = True  # It differentiates its gradients.
    logs = ("forget_loss", "retain_loss", "similarity", "stationarity", "penalty")

    def updates(self, network: nn.Module, context: StepContext) -> Iterator[Update]:
        settings = self.objective
        finished, place = divmod(context.step, settings.inner_steps + 1)
        if context.unlearns and place < settings.inner_steps:
            yield Update(_twice_differentiable(lambda: -self._inner(network, context)))
            return
        growth = settings.penalty_growth ** min(finished, 1000)
        penalty = context.logged["penalty"] = settings.penalty * min(growth, _MAX_PENALTY_GROWTH)
        yield Update(_twice_differentiable(lambda: self._outer(network, context, penalty)), 1, settings.outer_pace)

    def _inner(
        self,
        network: nn.Module,
        context: StepContext,
        retain: Predictions | None = None,
        *,
        with_similarity: bool = True,
    ) -> torch.Tensor:
        forget_loss, weight = self.predict(network, context, "forget").loss, self.objective.similarity_weight
        context.logged["forget_loss"] = forget_loss.item()
        if weight is None:
            weight = _DEFAULT_SIMILARITY_WEIGHT if forget_loss > _MIN_LOSS_FOR_SIMILARITY else 0.0
        if not (weight and with_similarity):
            return forget_loss
        retain_loss, parameters = (retain or self.predict(network, context, "retain")).loss, _trained(network)
        cosine = similarity(whole_gradient(forget_loss, parameters), whole_gradient(retain_loss, parameters))
        context.logged |= {"retain_loss": retain_loss.item(), "similarity": cosine.item()}
        return forget_loss - weight * cosine

    def _outer(self, network: nn.Module, context: StepContext, penalty: float) -> torch.Tensor:
        retain = self.predict(network, context, "retain")
        context.logged["retain_loss"] = retain.loss.item()
        if not penalty:
            return retain.loss
        has_tokens = len(retain.targets) > len(context.batch["retain"])
        is_exact = self.objective.curvature == "exact" if self.objective.curvature else not has_tokens
        slope = whole_gradient(self._inner(network, context, retain, with_similarity=is_exact), _trained(network))
        squared = dot(slope, slope)
        context.logged["stationarity"] = squared.item() ** 0.5
        # Differentiating the squared norm gives the Hessian-vector product, and no Hessian is formed.
        return retain.loss + penalty * squared


def _trained(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _twice_differentiable(loss: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Fused attention and cuDNN's recurrent layers have no second derivative."""

    def plainly() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            return loss()

    return plainly
