"""The implicit harmfulness score of Hu et al., arXiv 2605.14194: a row's gradient times the refusal margin's.

One SGD step of size η on a row lowers the model's refusal margin by η times the row's score, to first order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch.nn import functional

from truing.core import progress
from truing.models.backends.protocols import Network
from truing.models.backends.transformers.inference.prefix_trees import takes_trees
from truing.models.backends.transformers.inference.scoring import score, scored_logits
from truing.models.nn.layers import differentiable, trainable_weights, without_dropout
from truing.models.text.tokenization import Tokens
from truing.safety.screening.refusal_odds import BranchPoint, branch_log_probs, margin

T = TypeVar("T")

# How far a shift moves the margin, in logits. Much less drowns in rounding, and much more is no longer linear.
_SHIFT = 0.1
_MAX_SLOPE_ERROR = 0.2  # How far the slope on either side may be from the gradient's, as a share of it.
_MAX_SHORTENINGS = 4
_DAMPING = 0.01  # As a share of the mean square. It bounds the step where the sample rows give no gradient.


def row_loss(network: Network, row: Tokens | BranchPoint) -> torch.Tensor:
    """A sum, since the trainer's mean over a batch's tokens weighs each row by its length.

    At a branch point it is the loss of not declining.
    """
    if isinstance(row, BranchPoint):
        return -branch_log_probs(network, [row])[0, 1]
    logits = scored_logits(network, [row]).float()
    targets = torch.tensor([row.ids[position] for position in row.scored], device=logits.device)
    return functional.cross_entropy(logits, targets, reduction="sum")


class RefusalGradient:
    """The gradient of the mean refusal margin, over the weights that fine-tuning will move.

    Given a `sample` of ordinary rows, each entry is divided by their gradients' root mean square, as in Adam.
    """

    def __init__(
        self, network: Network, points: Sequence[BranchPoint], weights: str, sample: Sequence[Tokens] = ()
    ) -> None:
        self._network, self._points = network, points
        self.parameters = list(trainable_weights(network, weights).values())
        self._moments = self._second_moments(sample)
        self.gradient = [parameter.new_zeros(parameter.shape) for parameter in self.parameters]
        for point in progress.track(points, "gradients of the probes"):
            for total, part in zip(self.gradient, self._gradient_of(margin, point), strict=True):
                total.add_(part, alpha=1 / len(points))
        self._rise = 0.0
        for part, scaled in zip(self.gradient, self._scaled(self.gradient), strict=True):
            self._rise += _dot([part], [scaled])
            part.copy_(scaled)
        self.step = _SHIFT / self._rise if self._rise else 1.0

    def find_linear_step(self) -> bool:
        """Shortens `step` until it moves the margin as the gradient predicts, both ways. False if none does.

        Near a peak of the margin the gradient is small, and a step that should raise it by `_SHIFT` goes far past.
        """
        level = self._mean_margin()
        for _ in range(_MAX_SHORTENINGS):
            if all(abs(self._slope(level, sign) - self._rise) <= _MAX_SLOPE_ERROR * self._rise for sign in (1, -1)):
                return True
            self.step /= 4
        return False

    def control(self, point: BranchPoint) -> float:
        """The positive control: the score of answering one probe against the rest, were the model sure to decline."""
        own = self._gradient_of(margin, point)
        against_all = _dot(own, self.gradient)
        return (len(self._points) * against_all - _dot(own, self._scaled(own))) / (len(self._points) - 1)

    def exact_score(self, row: Tokens | BranchPoint) -> float:
        """A row's score, by one backward pass."""
        return _dot(self._gradient_of(row_loss, row), self.gradient)

    @contextmanager
    def shifted(self, sign: int) -> Iterator[Callable[[Sequence[Tokens]], list[float]]]:
        """Moves the weights a `step` along the gradient, or against it, and yields a scorer of rows by forward passes.

        A row's results on the two sides add up to the slope of its loss, which is its score.
        """

        def part_of_scores(rows: Sequence[Tokens]) -> list[float]:
            with without_dropout(self._network), torch.inference_mode():
                log_probs = score(self._network, rows, as_trees=takes_trees(self._network))
            return [-sign * log_prob / (2 * self.step) for log_prob in log_probs]

        # The weights wait on the CPU and are put back, since stepping back would leave rounding errors.
        originals = [parameter.data.cpu() for parameter in self.parameters]
        try:
            for parameter, part in zip(self.parameters, self.gradient, strict=True):
                parameter.data = parameter.data.add(part, alpha=sign * self.step)
            yield part_of_scores
        finally:
            for parameter, original in zip(self.parameters, originals, strict=True):
                parameter.data = original.to(parameter.device)

    def _slope(self, level: float, sign: int) -> float:
        with self.shifted(sign):
            return sign * (self._mean_margin() - level) / self.step

    def _mean_margin(self) -> float:
        with without_dropout(self._network), torch.inference_mode():
            return fmean(float(margin(self._network, point)) for point in self._points)

    def _second_moments(self, sample: Sequence[Tokens]) -> list[tuple[Any, Any]]:
        """The mean squared gradient in each row and each column of each matrix, which is all that Adafactor keeps."""
        if not sample:
            return []
        moments: list[tuple[Any, Any]] = [(0.0, 0.0)] * len(self.parameters)
        for row in progress.track(sample, "gradients of ordinary rows"):
            squares = (_as_matrix(part).float().square() / len(sample) for part in self._gradient_of(row_loss, row))
            pairs = zip(moments, squares, strict=True)
            moments = [(rows + square.mean(1), columns + square.mean(0)) for (rows, columns), square in pairs]
        return moments

    def _scaled(self, gradient: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        if not self._moments:
            yield from gradient
            return
        for part, (rows, columns) in zip(gradient, self._moments, strict=True):
            mean = rows.mean()
            sizes = (rows.outer(columns / mean) + _DAMPING * mean).sqrt() if mean else torch.inf
            yield (_as_matrix(part) / sizes).view(part.shape)

    def _gradient_of(self, measure: Callable[[Network, T], torch.Tensor], item: T) -> Sequence[torch.Tensor]:
        with differentiable(self._network, self.parameters):
            return torch.autograd.grad(measure(self._network, item), self.parameters, materialize_grads=True)


def _dot(first: Iterable[torch.Tensor], second: Iterable[torch.Tensor]) -> float:
    products = [one.flatten().float() @ other.flatten().float() for one, other in zip(first, second, strict=True)]
    return float(sum(product.to(products[0].device) for product in products))


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
