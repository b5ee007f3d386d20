"""Collectives between a launcher's processes: gloo for messages, and NCCL for tensors on a GPU.

It makes groups of its own and leaves torch's default one alone, which may be that of a user's script.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from truing.core.errors import InputError, first_line
from truing.core.launch import ALONE, RankInfo

distributed: Any = torch.distributed  # It declares few of its names for type checkers.

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
# One process may work for days while the rest wait. If it dies its connections close, and they learn so at once.
_COLLECTIVE_TIMEOUT = timedelta(days=21)


class TorchCommunicator:
    def __init__(self, rank_info: RankInfo) -> None:
        self.rank_info = rank_info
        self._groups: dict[str, Any] = {}
        try:
            store, _, _ = next(
                distributed.rendezvous("env://", rank_info.rank, rank_info.size, timeout=_RENDEZVOUS_TIMEOUT)
            )
            # The launcher's store outlives the processes that it restarts.
            self._store = distributed.PrefixStore(f"truing/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
            self._store.set(f"here/{rank_info.rank}", "")
            self._store.wait([f"here/{rank}" for rank in range(rank_info.size)], _RENDEZVOUS_TIMEOUT)
            self._groups["cpu"] = self._group(distributed.ProcessGroupGloo, timeout=_COLLECTIVE_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The environment tells of {rank_info.size} processes, and they could not meet: {first_line(error)}. "
                f"Each must run the same command. To work in one of them only, set {ALONE}=1."
            ) from None

    def all_gather(self, message: bytes) -> list[bytes]:
        lengths = [int(length) for length in self._gather(torch.tensor([len(message)]))]
        padded = torch.frombuffer(bytearray(message.ljust(max(lengths))), dtype=torch.uint8)
        return [part[:length].numpy().tobytes() for part, length in zip(self._gather(padded), lengths, strict=True)]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda and distributed.is_nccl_available():
            if "cuda" not in self._groups:
                self._groups["cuda"] = self._group(distributed.ProcessGroupNCCL)
                self._gpu = tensor.device  # A model may lie on several, and a group of NCCL takes one of each process.
            kind, buffer = "cuda", tensor.to(self._gpu)
        else:
            kind, buffer = "cpu", tensor.cpu()
        with self._using(kind) as group:
            group.allreduce([buffer]).wait()
        if buffer is not tensor:
            tensor.copy_(buffer)

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.rank_info.size)]
        with self._using("cpu") as group:
            group.allgather([parts], [own]).wait()
        return parts

    def _group(self, backend: Any, **options: Any) -> Any:
        store = distributed.PrefixStore(backend.__name__, self._store)
        return backend(store, self.rank_info.rank, self.rank_info.size, **options)

    @contextmanager
    def _using(self, kind: str) -> Iterator[Any]:
        """After a call that was cut short, no later one could tell whose answer it gets."""
        try:
            yield self._groups[kind]
        except BaseException as error:
            self._groups.clear()
            if not isinstance(error, RuntimeError | KeyError):
                raise
            raise InputError(
                "Another process of this run has gone, perhaps for lack of memory. What was done is kept. "
                "Run the command again to continue, with any number of processes."
            ) from None
