"""The rank and world size that a launcher, such as torchrun or accelerate, sets in the environment."""

import os
import pkgutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from truing.core.errors import InputError

ALONE = "TRUING_ALONE"
_CONNECT = "truing.models.nn.process_group:connect"


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The processes on this machine, which share its devices."""


class Communicator(Protocol):
    """The transport for collectives. Each call returns once all have made it, and raises if one of them has gone."""

    rank_info: RankInfo
    tensor_group: Any
    """The group of `torch.distributed` that carries tensors."""

    def all_gather(self, message: bytes) -> list[bytes]:
        """Everyone's message, by rank."""

    def all_reduce(self, tensor: Any) -> None:
        """Replaces `tensor` with its sum over the processes."""


def rank_info() -> RankInfo:
    if os.environ.get(ALONE, "0") not in ("", "0") or not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return RankInfo()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    given = [os.environ.get(name, default) for name, default in zip(names, "0101", strict=True)]
    if not all(number.isdecimal() for number in given) or int(given[0]) >= int(given[1]):
        stated = ", ".join(f"{name}={number}" for name, number in zip(names, given, strict=True))
        raise InputError(f"The environment has {stated}, which no launcher would set. Set {ALONE}=1 to ignore it.")
    return RankInfo(*map(int, given)) if int(given[1]) > 1 else RankInfo()


def connect() -> AbstractContextManager[Communicator | None]:
    """Gives None in a process that was started by itself. Otherwise it waits for the others."""
    return pkgutil.resolve_name(_CONNECT)(rank_info()) if rank_info().size > 1 else nullcontext()
