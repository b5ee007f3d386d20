"""Data parallelism: splitting the forward passes of a training step among the processes.

Each process runs the network on its part of a batch, and all get the whole output, through a sum that can be
differentiated any number of times. So each computes the very loss that one process would, whatever its form, and the
mean of their gradients is its gradient. That also holds for any part of a loss that was not split.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from truing.core import distributed
from truing.core.distributed import ProcessGroup

Row = TypeVar("Row")

_ENTRIES_PER_SUM = 2**24


@dataclass
class _Training:
    uses_rng: bool = False
    """Whether the network has been seen to draw random numbers, as dropout does."""


_training: ContextVar[_Training | None] = ContextVar("training", default=None)


@contextmanager
def data_parallel() -> Iterator[None]:
    """Passes are split inside this block only, whose owner must take the mean of the gradients."""
    token = _training.set(_Training())
    try:
        yield
    finally:
        _training.reset(token)


def is_data_parallel() -> bool:
    return _training.get() is not None and distributed.world_size() > 1


def is_shard(parameter: torch.Tensor) -> bool:
    """Whether this process holds only a part of it, as under FSDP."""
    return hasattr(parameter, "device_mesh")


def is_sharded(network: torch.nn.Module) -> bool:
    """If so, each process must read its part of a batch in exactly one pass."""
    return is_data_parallel() and any(map(is_shard, network.parameters()))


def split_forward(compute: Callable[[Sequence[Row]], torch.Tensor], rows: Sequence[Row]) -> torch.Tensor:
    """What `compute(rows)` gives, which must be each row's own entries, one row after another along the first axis."""
    return split_forward_many(lambda some: [compute(some)], rows)[0]


def split_forward_many(
    compute: Callable[[Sequence[Row]], Sequence[torch.Tensor]], rows: Sequence[Row]
) -> Sequence[torch.Tensor]:
    """The same, where one pass gives several tensors."""
    training, group = _training.get(), distributed.group()
    if training is None or group is None or training.uses_rng or len(rows) < 2:
        return compute(rows)
    own, before = distributed.shard(rows), _RngState()
    with distributed.single_process():
        # A process that has no row still needs a graph like the others', to take part in the backward pass.
        parts = compute(own) if own else [part[:0] for part in compute(rows[:1])]
    own_shapes = [(len(part), part.requires_grad) for part in parts]
    uses_rng, shapes = zip(*group.exchange("a forward pass", [before.has_advanced(), own_shapes]), strict=True)
    if any(uses_rng):  # Which numbers a row draws depends on its batch, so parts would not add up to the whole.
        training.uses_rng = True
        before.restore()
        return compute(rows)
    return [_gather(part, everyones, group) for part, *everyones in zip(parts, *shapes, strict=True)]


def whole_gradient(value: torch.Tensor, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The gradient over all processes' rows. It has a graph, so what is made of it can be differentiated again."""
    parts = torch.autograd.grad(value, list(parameters), create_graph=True, materialize_grads=True)
    group = distributed.group()
    if group is None or not is_data_parallel():
        return parts
    means: list[torch.Tensor] = []
    for bucket in _buckets(parts):
        means += _unflatten(_AllReduce.apply(_flatten(bucket), group, "a whole gradient") / group.size, bucket)
    return means


def average_gradients(parameters: Sequence[torch.Tensor]) -> None:
    """A parameter that has a gradient in no process is left without one."""
    group = distributed.group()
    if group is None or any(map(is_shard, parameters)):  # FSDP has taken the mean of those.
        return
    reached = group.exchange("the gradients", [parameter.grad is not None for parameter in parameters])
    gradients = []
    for parameter, *where in zip(parameters, *reached, strict=True):
        if any(where):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
    for bucket in _buckets(gradients):
        group.all_reduce("the gradients", total := _flatten(bucket))
        for gradient, mean in zip(bucket, _unflatten(total.div_(group.size), bucket), strict=True):
            gradient.copy_(mean)


class _AllReduce(torch.autograd.Function):
    """The sum over the processes, which is its own adjoint."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: ProcessGroup, topic: str) -> torch.Tensor:
        # On a GPU the backward pass runs in other threads, which know of no group and keep no certain order.
        context.group, context.topic = group, f"the gradient of sum {group.collectives}"
        total = tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce(topic, total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _AllReduce.apply(gradients[0], context.group, context.topic), None, None


class _RngState:
    """The state of torch's generators."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def has_advanced(self) -> bool:
        now = _RngState()
        return not all(map(torch.equal, [self._cpu, *self._gpus], [now._cpu, *now._gpus]))

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)


def _gather(part: torch.Tensor, everyones: Sequence[tuple[int, bool]], group: ProcessGroup) -> torch.Tensor:
    """`everyones` has the length of each process's part, and whether that has a graph."""
    lengths, has_graph = zip(*everyones, strict=True)
    sides = lengths[: group.rank], lengths[group.rank + 1 :]
    ahead, behind = (part.new_zeros(sum(side), *part.shape[1:]) for side in sides)
    # Its own rows may reach no trained weight where another's do, and it must join their backward pass all the same.
    ahead.requires_grad_(any(has_graph) and not part.requires_grad)
    return _AllReduce.apply(torch.cat([ahead, part, behind]), group, "the outputs")


def _buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Adapters are hundreds of small tensors, and each sum costs a round trip."""
    bucket: list[torch.Tensor] = []
    entries = 0
    for tensor in tensors:
        if bucket and (entries >= _ENTRIES_PER_SUM or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, entries = [], 0
        bucket.append(tensor)
        entries += tensor.numel()
    if bucket:
        yield bucket


def _flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors])


def _unflatten(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.device) for part, tensor in zip(parts, tensors, strict=True)]
