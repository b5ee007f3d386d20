"""Calling the worker process. If llama.cpp refuses a file or crashes, that is an error with its own words."""

import json
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from truing.core.errors import InputError
from truing.core.escaping import on_one_line

_PIPE_BYTES = 1 << 20
_FUNCTION_NAME = re.compile(r"^(?:(?:\w+|\S+\.(?:c|cpp|h):\d+|error loading model(?: \w+)?): )+")
_UNKNOWN = re.compile(r"unknown (model architecture|pre-tokenizer|tokenizer)|invalid ggml type")


class Worker:
    """It starts with the first call, and ends when nothing refers to it any more."""

    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, name: str, **arguments: Any) -> Any:
        return self.call_for_values(name, **arguments)[0]

    def call_for_values(self, name: str, **arguments: Any) -> tuple[Any, np.ndarray]:
        """The result, and the numbers that follow it as one flat array."""
        process: Any = self._process or self._start()
        try:
            process.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
            process.stdin.flush()
            result, size = json.loads(process.stdout.readline())
            values = np.empty(size, np.float32)
            if process.stdout.readinto(values.data.cast("B") if size else bytearray()) < values.nbytes:
                raise EOFError
        except (OSError, ValueError, EOFError):
            error = self._explain(process.wait())
            self.stop()
            raise error from None
        except BaseException:  # The rest of this answer would be taken for the next.
            self.stop()
            raise
        return result, values

    def stop(self) -> None:
        if self._process:
            self._process = None
            self._close()

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - It lasts as long as the process.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(self._path)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, pipesize=_PIPE_BYTES
        )
        self._close = weakref.finalize(self, _close, self._process, self._log)
        return self._process

    def _explain(self, status: int) -> InputError:
        self._log.seek(0)
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        is_traceback = any(line.startswith("Traceback") for line in lines)
        said = on_one_line(_FUNCTION_NAME.sub("", lines[-is_traceback]).strip(" ."))[:300] if lines else ""
        if status < 0:
            return InputError(
                f"llama.cpp crashed on {self._name} with {signal.Signals(-status).name}{f' ({said})' * bool(said)}. "
                "What was measured is kept. If memory ran out, lower --batch-size and run the command again; "
                "otherwise convert the file again, or upgrade llama-cpp-python."
            )
        fix = "Upgrade llama-cpp-python, or serve the file and give its address" if _UNKNOWN.search(said) else ""
        return InputError(f"llama.cpp cannot run {self._name}: {said}. {fix or 'Convert the model again'}.")


def _close(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    with suppress(OSError), log, process:
        pass
