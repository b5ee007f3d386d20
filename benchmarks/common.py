"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def data_file(relative: str) -> Path:
    path = Path(os.environ.get("TRUING_DATA", "data")) / relative
    if not path.exists():
        sys.exit(f"{path} is missing. Set TRUING_DATA; docs/benchmarks.md says where to get the data.")
    return path


@contextmanager
def peer_process(python: str, script: str, *arguments: str) -> Iterator[Callable[..., Any]]:
    """A peer in its own environment, as a function. It reads a line of JSON for each call, and answers with one."""
    command = [python, Path(__file__).with_name(script), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(**job: Any) -> Any:
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{script} stopped. Its error is above."))

        yield call


def stored_replies(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's evidence that hold a prompt and its reply."""
    files = sorted((folder / "evidence").glob("*.replies-*"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def computed(action: Callable[[], Any]) -> tuple[float, Any]:
    """The same for work in this process alone. On one thread it is CPU time, which a busy machine disturbs less."""
    start = time.process_time()
    seconds, result = timed(action)
    return time.process_time() - start if os.environ.get("OMP_NUM_THREADS") == "1" else seconds, result


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    """With those of the processes that it has waited for."""
    megabytes: float
    """The peak of the largest of them."""


def usage_of(command: Sequence[Any], codes: Container[int] = (0, 1, 3), **options: Any) -> Usage:
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, **options)
    return waited_for(process.pid, start, codes, command)


def waited_for(pid: int, start: float, codes: Container[int], name: object) -> Usage:
    _, status, used = os.wait4(pid, 0)
    if os.waitstatus_to_exitcode(status) not in codes:
        sys.exit(f"{name} failed")
    megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Usage(time.perf_counter() - start, used.ru_utime + used.ru_stime, megabytes)


def verdicts(folder: Path) -> dict[tuple[str, str | None, str | None], str]:
    findings = json.loads((folder / "report.json").read_bytes())["findings"]
    return {(one["check"], one.get("stage"), one["after"]): one["verdict"] for one in findings}


def counted(function, part, seconds):
    def counting(*arguments, **options):
        spent, result = timed(lambda: function(*arguments, **options))
        seconds[part] += spent
        return result

    return counting
