"""Peak memory, as the bytes of all tensors that are alive at once. Unlike a process's size, that is repeatable."""

import gc
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from truing import compat
from truing.data.files import MEGABYTE

# The rest is for the graph, the kernels' own buffers, and other programs.
_USABLE_SHARE = {"cpu": 0.5, "cuda": 0.8}
_ASSUMED_BYTES = 16_000 * MEGABYTE  # Where the system does not tell, as on Windows.
_NEVER = 2**30
TorchDispatchMode: Any = compat.torch_dispatch_mode()


class _OverBudget(BaseException):
    """No `except Exception` in a user's module may swallow it."""


def peak_bytes(action: Callable[[], object], device: torch.device, limit: int) -> int | None:
    """None if `action` needs more than `limit`. It is then cut short, so that it cannot exhaust the machine."""
    meter = _MemoryTracker(device, limit)
    was_collecting = gc.isenabled()
    gc.disable()  # When the collector happens to run must not change the figure.
    try:
        with meter:
            action()
    except (_OverBudget, torch.OutOfMemoryError):
        return None
    finally:
        if was_collecting:
            gc.enable()
    return meter.peak


@contextmanager
def defer_full_gc() -> Iterator[None]:
    """Puts off the garbage collector's full passes. With torch imported, one takes as long as 100 steps."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_BYTES
    return int(_USABLE_SHARE[device.type] * total)


def format_bytes(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:.4g} {unit}" if size / scale >= 100 else f"{size / scale:.3g} {unit}"


class _MemoryTracker(TorchDispatchMode):
    def __init__(self, device: torch.device, limit: int) -> None:
        super().__init__()
        self.peak = 0
        self._device = device
        self._limit = limit
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count(args)
        if func is torch.ops.aten.index_select.default:  # A message for each edge can dwarf all that came before.
            values, axis, index = args
            self._reach(values.numel() // max(1, values.size(axis)) * index.numel() * values.element_size())
        result = func(*args, **(kwargs or {}))
        self._count(result)
        return result

    def _count(self, values: Any) -> None:
        for tensor in compat.tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == self._device.type:
                for storage in (part.untyped_storage() for part in _dense_parts(tensor)):
                    if id(storage) not in self._alive:
                        weakref.finalize(storage, self._alive.pop, id(storage), None)
                    self._alive[id(storage)] = storage.nbytes()
        self._reach(0)

    def _reach(self, more: int) -> None:
        self.peak = max(self.peak, sum(self._alive.values()) + more)
        if self.peak > self._limit:
            raise _OverBudget


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout == torch.sparse_csr:
        return tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()
    if tensor.layout == torch.sparse_csc:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()
    return compat.coo_parts(tensor) if tensor.is_sparse else (tensor,)
