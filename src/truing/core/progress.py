"""Progress on standard error: live bars on a terminal, an occasional line in a log, and nothing when quiet."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from truing.core import distributed
from truing.core.escaping import printable

T = TypeVar("T")

_SECONDS_BETWEEN_LOG_LINES = 15.0
_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_has_lines: ContextVar[bool] = ContextVar("has_lines", default=True)
_said: ContextVar[set[str] | None] = ContextVar("said", default=None)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody reads the progress any more. rich would end the program."""
        self.quiet = True


@contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """Shows the progress of all work done inside the block. Of several processes, the first shows its own."""
    if not enabled or distributed.rank():
        yield
        return
    console = _Console(file=sys.stderr, highlight=False)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    is_live = console.is_terminal or console.is_jupyter
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not is_live) as display:
        token, said = _display.set(display), _said.set(set())
        try:
            yield
        finally:
            _display.reset(token)
            _said.reset(said)


@contextmanager
def bars_only() -> Iterator[None]:
    """Shows transient bars and no log lines, for a caller that prints its own output."""
    token = _has_lines.set(False)
    try:
        with shown():
            yield
    finally:
        _has_lines.reset(token)


def say(text: str) -> None:
    if (display := _display.get()) and _has_lines.get():
        display.console.print(printable(text), markup=False, emoji=False, soft_wrap=True)


def say_once(text: str) -> None:
    """For what holds of many rows, or of a file that several checks read."""
    if (said := _said.get()) is not None and text not in said:
        said.add(text)
        say(text)


@contextmanager
def task(label: str, total: int, *, done: int = 0, logged: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Bars for the inside of one batch are not `logged`."""
    display = _display.get()
    if display is None:
        yield lambda _: None
        return
    bar = display.add_task(printable(label), total=total, completed=done)
    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        display.advance(bar, amount)
        overdue = display.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES
        if logged and (done >= total or overdue):
            say(f"  {label}: {done:,}/{total:,}")
            last_line = time.monotonic()

    try:
        yield advance
    finally:
        display.remove_task(bar)


def track(items: Sequence[T], label: str, *, logged: bool = True) -> Iterator[T]:
    with task(label, len(items), logged=logged) as advance:
        for item in items:
            yield item
            advance(1)
