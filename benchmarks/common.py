"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
