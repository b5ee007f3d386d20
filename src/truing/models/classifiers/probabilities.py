"""A plain module may end in a softmax or a sigmoid. Its probabilities are turned back into logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SIGMOIDS = (torch.sigmoid, torch.sigmoid_, torch.Tensor.sigmoid, torch.Tensor.sigmoid_, torch.special.expit)
_FLOAT = torch.finfo(torch.float32)


def are_distributions(scores: torch.Tensor) -> bool:
    tolerance = max(1e-3, 2 * torch.finfo(scores.dtype).eps) if scores.is_floating_point() else 0
    return bool((scores >= 0).all() and ((scores.float().sum(1) - 1).abs() < tolerance).all())


def before_softmax(scores: torch.Tensor) -> torch.Tensor:
    return scores.float().clamp_min(_FLOAT.tiny).log()


def ends_in_sigmoid(run: Callable[[], torch.Tensor]) -> bool:
    """A lone logit may lie between 0 and 1 too, so only watching the module at work tells the two apart."""
    with torch.no_grad(), _LastSigmoid() as watch:
        scores = run()
    return watch.result is not None and torch.equal(watch.result.flatten().to(scores), scores.flatten())


def before_sigmoid(scores: torch.Tensor) -> torch.Tensor:
    return scores.float().clamp(_FLOAT.tiny, 1 - _FLOAT.eps).logit()


class _LastSigmoid(TorchFunctionMode):
    result: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SIGMOIDS:
            self.result = result
        return result
