"""Standard output and error that survive a closed pipe, so that `| head -1` changes neither work nor exit code."""

import io
import os
import sys
from typing import Any, TextIO


class _Output(io.FileIO):
    """Drops what can no longer be written for one of the `ignored` reasons."""

    def __init__(self, descriptor: int, ignored: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._ignored = ignored

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _discard(self.fileno())  # Or the flush at exit would fail again, and change the exit code.
            if not isinstance(error, self._ignored):
                raise
            return super().write(data)


def guard_streams() -> None:
    """A full disk under standard output stays an error, since a result is lost. Standard error holds none."""
    sys.stdout = _guarded(sys.stdout, 1, ConnectionError if os.name == "posix" else OSError)
    sys.stderr = _guarded(sys.stderr, 2, OSError)


def _guarded(stream: TextIO | None, descriptor: int, ignored: type[OSError]) -> TextIO:
    if stream is None:  # Closed from the start. The next file to be opened would get its number.
        _discard(descriptor)
    elif not isinstance(stream, io.TextIOWrapper):
        return stream
    elif stream.isatty() or stream not in (sys.__stdout__, sys.__stderr__):
        stream.reconfigure(errors="backslashreplace")  # A reply may hold what the terminal cannot encode.
        return stream
    buffer = io.BufferedWriter(_Output(descriptor, ignored))
    return io.TextIOWrapper(buffer, stream.encoding if stream else "utf-8", "backslashreplace", line_buffering=True)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
