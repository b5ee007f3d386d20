"""A bounded number of calls at a time."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_GRACE_SECONDS = 5.0


def in_parallel(
    work: Callable[[T, threading.Event], R], items: Sequence[T], threads: int, advance: Callable[[int], None]
) -> list[R]:
    """The first error sets the event and starts no more work. Calls under way are paid for, so they may finish."""
    waiting, cancelled = deque(enumerate(items)), threading.Event()
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def serve() -> None:
        while not cancelled.is_set():
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item, cancelled)
                advance(1)
            except BaseException as error:
                errors.append(error)
                cancelled.set()

    # An executor's threads are joined at exit, so Ctrl-C would wait for the slowest call.
    contexts = [contextvars.copy_context() for _ in range(min(threads, len(items)))]  # These hold the display.
    workers = [threading.Thread(target=context.run, args=(serve,), daemon=True) for context in contexts]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except KeyboardInterrupt:
        cancelled.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join(max(0.0, deadline - time.monotonic()))
        raise
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
