"""Choosing a device and its precision, freeing memory, and estimating run time."""

import ctypes
import gc
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from truing.core import launch
from truing.core.errors import InputError
from truing.core.subjects import Work
from truing.core.wording import count
from truing.models.nn.cpu_matmul import fast_matmul

ALL_GPUS = "all"
# Decoding multiplies thin matrices and attends to a cache, so a written token costs more than a read one.
_COST_OF_WRITING = {"cpu": 1.3, "cuda": 6.0, "mps": 4.0}
_SHARE_OF_PEAK_SPEED = 0.55
_MIN_PARAMETERS_TO_FREE = 2**22
_CONTAINER_CAPS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, is_there in present.items() if is_there]
    kind, _, index = {"auto": usable[0], ALL_GPUS: "cuda"}.get(name, name).partition(":")
    has_index = not index or (kind == "cuda" and index.isdigit() and int(index) < torch.cuda.device_count())
    if name == ALL_GPUS and kind not in usable:
        raise InputError("--device all spreads a model over the GPUs, and this machine has none. Drop it.")
    if kind not in usable or not has_index:
        raise InputError(f"--device {name} is not on this machine. Choose from: {', '.join(usable)}.")
    if kind == "cuda" and index and launch.rank_info().local_size > 1:
        raise InputError(f"--device {name} would put all processes on one GPU. Drop it, or set CUDA_VISIBLE_DEVICES.")
    if kind == "cuda" and not index and (name == ALL_GPUS or launch.rank_info().local_size > 1):
        index = str(own_gpus()[0])
        torch.cuda.set_device(int(index))  # Or each process would also take memory on the first.
    return torch.device(kind, int(index)) if index else torch.device(kind)


def own_gpus() -> range:
    """A machine's GPUs are dealt evenly to its processes."""
    place, present = launch.rank_info(), torch.cuda.device_count()
    if not (each := present // place.local_size):
        raise InputError(
            f"This machine has {count(present, 'GPU')} for {place.local_size} processes. Start no more processes than "
            "it has GPUs, or give --device cpu."
        )
    return range(place.local_rank * each, (place.local_rank + 1) * each)


def choose_dtype(name: str, device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    """On most CPUs 16-bit arithmetic is several times slower. On an accelerator it halves the memory."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    if stored == torch.float16:
        return torch.float16
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float32


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # CUDA has a subclass of its own for this, and MPS has only the words.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            raise InputError(f"The device ran out of memory. {advice}") from None
        raise


def memory_of(device: torch.device) -> int:
    """All that this process may count on. A CPU's is shared among the processes, and a container may cap it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    found = []
    with suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for cap in _CONTAINER_CAPS:
        with suppress(ValueError, OSError):
            found.append(int(cap.read_text()))
    return min(found, default=0) // launch.rank_info().local_size


def spare_memory(network: torch.nn.Module, device: torch.device) -> int:
    if device.type == "cuda":  # What torch has reserved and does not use is ours too.
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return max(0, memory_of(device) - sum(weight.nbytes for weight in network.parameters() if weight.device == device))


def free_memory(parameters: float = math.inf) -> None:
    """After letting go of so many `parameters`. It walks all of Python's objects, which few are not worth."""
    if parameters < _MIN_PARAMETERS_TO_FREE:
        return
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    # glibc keeps freed pages for itself, and the next model would be loaded on top of them.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def estimate_seconds(work: Work, parameters: int, device: torch.device, dtype: torch.dtype) -> float:
    tokens = work.read_tokens + _COST_OF_WRITING.get(device.type, 1) * work.written_tokens + 3 * work.trained_tokens
    return 2 * parameters * tokens / (_SHARE_OF_PEAK_SPEED * _operations_per_second(device, dtype))


@cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    size = 768 if device.type == "cpu" else 4096
    layer = torch.nn.Linear(size, size, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(torch.ones(size, size, device=device, dtype=dtype), requires_grad=False)
    timings = []
    with fast_matmul(layer):
        for _ in range(12):
            start = time.perf_counter()
            layer(layer.weight)[0, 0].item()
            timings.append(time.perf_counter() - start)
    return 2 * size**3 / min(timings)
