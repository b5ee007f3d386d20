"""The groups of `torch.distributed` that a command works in: gloo for messages, and NCCL for tensors on a GPU."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate.utils import patch_environment

from truing.core.errors import InputError, first_line
from truing.core.launch import ALONE, RankInfo

distributed: Any = torch.distributed  # It declares few of its names for type checkers.

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# One process may work for days while the rest wait. If it dies its connections close, and they learn so at once.
_COLLECTIVE_TIMEOUT = timedelta(days=21)
_commands = itertools.count()


@contextmanager
def connect(rank_info: RankInfo) -> Iterator["TorchCommunicator"]:
    """A default group that the user's script has made is used. One that is made here ends with the command."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    # Under accelerate's setting for FSDP, transformers would load the weights in the first process only.
    with patch_environment(accelerate_use_fsdp="false"), ExitStack() as groups:
        try:
            # The launcher's store outlives the processes that it restarts.
            prefix = f"truing/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_commands)}"
            store = distributed.PrefixStore(prefix, _store(rank_info))
            store.set(f"here/{rank_info.rank}", "")
            store.wait([f"here/{rank}" for rank in range(rank_info.size)], _RENDEZVOUS_TIMEOUT)
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", store=store, rank=rank_info.rank, world_size=rank_info.size)
                groups.callback(distributed.destroy_process_group)
            own = [distributed.new_group(backend=one, timeout=_COLLECTIVE_TIMEOUT) for one in ("gloo", backend)]
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The environment tells of {rank_info.size} processes, and they could not meet: {first_line(error)}. "
                f"Each must run the same command. To work in one of them only, set {ALONE}=1."
            ) from None
        for group in own:
            groups.callback(distributed.destroy_process_group, group)
        yield TorchCommunicator(rank_info, *own)


@cache
def _store(rank_info: RankInfo) -> Any:
    return next(distributed.rendezvous("env://", rank_info.rank, rank_info.size, timeout=_RENDEZVOUS_TIMEOUT))[0]


class TorchCommunicator:
    def __init__(self, rank_info: RankInfo, message_group: Any, tensor_group: Any) -> None:
        self.rank_info, self._message_group, self.tensor_group = rank_info, message_group, tensor_group

    def all_gather(self, message: bytes) -> list[bytes]:
        """`all_gather_object` would unpickle what it receives."""
        lengths = [int(length) for length in self._gather(torch.tensor([len(message)]))]
        padded = torch.frombuffer(bytearray(message.ljust(max(lengths))), dtype=torch.uint8)
        return [part[:length].numpy().tobytes() for part, length in zip(self._gather(padded), lengths, strict=True)]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        # A model may lie on several GPUs, and a group takes one of each process.
        buffer = tensor.to(torch.cuda.current_device()) if tensor.is_cuda else tensor.cpu()
        with _expecting_all():
            distributed.all_reduce(buffer, group=self.tensor_group)
        if buffer is not tensor:
            tensor.copy_(buffer)

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.rank_info.size)]
        with _expecting_all():
            distributed.all_gather(parts, own, group=self._message_group)
        return parts


@contextmanager
def _expecting_all() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise InputError(
            "Another process of this run has gone, perhaps for lack of memory. What was done is kept. "
            "Run the command again to continue, with any number of processes."
        ) from None
