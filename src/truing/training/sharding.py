"""Training through FSDP2: each process holds a share of the weights, of their gradients and of the optimiser."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from truing import compat
from truing.core.distributed import ProcessGroup
from truing.core.errors import InputError
from truing.models.backends.transformers.inference.prefix_trees import takes_trees
from truing.models.backends.transformers.inference.rope import short_context
from truing.models.nn.data_parallel import is_shard
from truing.models.nn.devices import free_memory
from truing.models.nn.layers import find_blocks


def can_shard(network: Any) -> bool:
    """Every process must make the same passes over the same blocks. A language model on one device does."""
    is_text_model = hasattr(network, "generate") and network.config.get_text_config() is network.config
    if is_text_model and not short_context(network) and len({one.device for one in network.parameters()}) == 1:
        with suppress(InputError):
            return bool(find_blocks(network)) and network.device.type in ("cpu", "cuda")
    return False


@contextmanager
def sharded(network: Any, group: ProcessGroup) -> Iterator[dict[str, nn.Parameter]]:
    """Yields the shards by name. If the block succeeds, the network is whole again, with the weights that they hold."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    def meet(*_: object) -> None:
        group.exchange("a sharded pass")

    takes_trees(network)  # Its trial passes may have been made in some of the processes only.
    mesh = DeviceMesh.from_group(group.communicator.tensor_group, network.device.type)
    whole, origin = dict(network.named_parameters()), type(network).__module__
    guarded = compat.patched_forward({network: group.communicating()(network.forward)})
    with compat.undoing_fsdp(network), guarded, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # Of changing its outputs in place, which none does.
        for module in (*find_blocks(network), network):
            own = [one for one in module.parameters() if not is_shard(one)]
            fully_shard(module, mesh=mesh)
            for parameter in own:
                parameter.data = parameter.new_empty(0)
        type(network).__module__ = origin  # FSDP has given it a subclass, which scoring must still know as built in.
        # A process that has failed says so here, before the others wait for its weights.
        network.register_forward_pre_hook(meet, prepend=True)
        shards = dict(network.named_parameters())
        free_memory()
        yield shards
        group.exchange("gathering the weights")
        free_memory()
        with group.communicating(), torch.no_grad():
            for name, shard in shards.items():
                shard.grad = None
                whole[name].data = shard.full_tensor()


def shard_like(shard: Any, whole: torch.Tensor) -> torch.Tensor:
    """This process's part of `whole`, which every process has. Where `shard` is no shard, that is all of it."""
    if not is_shard(shard) or whole.shape != shard.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
