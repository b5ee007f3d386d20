"""Collective operations for a run with several processes, all of which execute the same code.

Every collective all-gathers JSON, whatever its topic. So a process that fails can tell the others wherever they
happen to wait, and all raise the same error. With one process, each function here simply does the work.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from truing.core import launch
from truing.core.errors import InputError, first_line
from truing.core.launch import Communicator

T = TypeVar("T")
R = TypeVar("R")

_EXIT_TOPIC = "the end"


class MainProcessOnly(BaseException):
    """Work that only the first process may do, such as a paid call, has come up in another's batch."""


class ProcessGroup:
    """The processes of one command."""

    def __init__(self, communicator: Communicator, outer: "ProcessGroup | None" = None) -> None:
        self.rank, self.size = communicator.rank_info.rank, communicator.rank_info.size
        self.collectives = 0
        self.communicator, self._outer = communicator, outer
        self._ended: BaseException | None = None

    def exchange(self, topic: str, value: Any = None, error: BaseException | None = None) -> list[Any]:
        """Everyone's `value`, by rank. If any has an `error`, all raise that of the lowest rank."""
        if self._ended:
            raise self._ended
        self.collectives += 1
        sent = json.dumps(
            {"topic": topic, "value": value, "error": error and _serialize_error(error, self.rank)}
        ).encode()
        with self.communicating():
            messages = [json.loads(message) for message in self.communicator.all_gather(sent)]
        topics = list(dict.fromkeys(message["topic"] for message in messages))
        faults = (
            error if rank == self.rank else _deserialize_error(message["error"])
            for rank, message in enumerate(messages)
            if message["error"]
        )
        fault = next(faults, None)
        if len(topics) > 1:
            self._ended = fault = fault or InputError(
                f"The processes fell out of step, at {topics[0]} and at {topics[1]}. Give each the same command, "
                "files, versions and kind of device, and run it again to continue."
            )
        if fault:
            raise fault
        return [message["value"] for message in messages]

    def all_reduce(self, topic: str, tensor: Any) -> None:
        """Sums `tensor` over the processes, in place."""
        self.exchange(f"{topic} of shape {list(tensor.shape)}")  # A sum alone would wait for one that has failed.
        with self.communicating():
            self.communicator.all_reduce(tensor)

    def leave(self, error: BaseException | None) -> None:
        if not (self._ended and error):
            self.exchange(_EXIT_TOPIC, error=error)

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """After a collective that was cut short, no later one could tell whose answer it gets. So none is made."""
        try:
            yield
        except BaseException as error:
            self._cut_off(error)
            raise

    def _cut_off(self, error: BaseException) -> None:
        self._ended = error
        if self._outer:
            self._outer._cut_off(error if isinstance(error, InputError) else InputError(first_line(error)))


@dataclass(frozen=True)
class _State:
    rank: int = 0
    """In the whole command."""
    group: ProcessGroup | None = None
    """The group that this process currently synchronizes with."""


_state: ContextVar[_State | None] = ContextVar("state", default=None)


@contextmanager
def launched() -> Iterator[None]:
    """Runs the block together with the launcher's other processes. If it fails in one, it fails in all."""
    outer = group()  # A command inside another has that one's processes.
    with nullcontext(outer.communicator if outer else None) if _state.get() else launch.connect() as communicator:
        if communicator is None:
            yield
            return
        members = ProcessGroup(communicator, outer)
        with _with_state(_State(members.rank, members)):
            try:
                yield
            except BaseException as error:
                members.leave(error)
                raise
            members.leave(None)


@contextmanager
def single_process() -> Iterator[None]:
    """For work that the others do not do. Inside the block, this process is as if there were none."""
    with _with_state(_State(rank())):
        yield


def group() -> ProcessGroup | None:
    return (_state.get() or _State()).group


def rank() -> int:
    """0 in the first process, which is the one that prints, calls endpoints and writes the results."""
    return (_state.get() or _State()).rank


def world_size() -> int:
    return members.size if (members := group()) else 1


def is_main_process() -> bool:
    """Whether this is rank 0, or is working alone."""
    return not group() or not rank()


def all_gather(topic: str, work: Callable[[], R]) -> list[R]:
    """Each process does `work` alone, and gets the results of all, which must be JSON. An error is raised in all."""
    members = group()
    if members is None:
        return [work()]
    try:
        with single_process():
            result = work()
    except Exception as error:
        return members.exchange(topic, error=error)
    return members.exchange(topic, result)


def barrier(topic: str) -> None:
    all_gather(topic, lambda: None)


def on_main_process(topic: str, work: Callable[[], R]) -> R:
    """When all have come this far, the first does `work` alone. All get its result, which must be JSON."""
    barrier(topic)
    is_mine = is_main_process()
    return all_gather(topic, lambda: work() if is_mine else None)[0]  # type: ignore[return-value]


def broadcast(topic: str, value: T) -> T:
    """The first process's `value`, for one that may differ between them, such as a time."""
    return all_gather(topic, lambda: value)[0]


def shard(items: Sequence[T]) -> Sequence[T]:
    """This process's part. Neighbours stay together, since they often share a prompt."""
    members = group()
    if members is None:
        return items
    start, end = (-(-len(items) * edge // members.size) for edge in (members.rank, members.rank + 1))
    return items[start:end]


def map_sharded(topic: str, items: Sequence[T], work: Callable[[Sequence[T]], list[R]]) -> list[R]:
    """What `work(items)` gives, with each process doing a part. Its results must be JSON, one for each item."""
    own = shard(items)
    return [result for part in all_gather(topic, lambda: work(own) if own else []) for result in part]


@contextmanager
def _with_state(state: _State) -> Iterator[None]:
    token = _state.set(state)
    try:
        yield
    finally:
        _state.reset(token)


def _serialize_error(error: BaseException, where: int) -> dict[str, Any]:
    if isinstance(error, InputError):
        fields = {name: value for name, value in vars(error).items() if isinstance(value, str)}
        return {"kind": _name(type(error)), "text": str(error), "fields": fields}
    if isinstance(error, OSError) and error.errno:
        return {"system": [error.errno, error.strerror, error.filename and str(error.filename)]}
    if isinstance(error, KeyboardInterrupt):
        return {"interrupted": True}
    return {"text": f"{type(error).__name__} in process {where}: {first_line(error)}"}


def _deserialize_error(described: dict[str, Any]) -> BaseException:
    """An input error keeps its class, so that code which catches it does so in every process."""
    if "system" in described:
        return OSError(*described["system"])
    if "interrupted" in described:
        return KeyboardInterrupt()
    if "kind" not in described:
        return RuntimeError(described["text"])
    kinds = [InputError]
    for kind in kinds:
        kinds += kind.__subclasses__()
    kind = next((kind for kind in kinds if _name(kind) == described["kind"]), InputError)
    error = kind.__new__(kind, described["text"])
    vars(error).update(described["fields"])
    return error


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
