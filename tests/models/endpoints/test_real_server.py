import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import truing
from truing import InputError
from truing.data.prompts import Prompt


@pytest.fixture
def served(assistant, tmp_path):
    """The URL at which `transformers serve` runs the tiny assistant."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    options = [str(assistant()), "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    # Its own entry point, since the `transformers` command imports every other subcommand first.
    start = "import typer; from transformers.cli.serve import Serve; typer.run(Serve)"
    with (
        log.open("w") as output,
        subprocess.Popen([sys.executable, "-c", start, *options], stdout=output, stderr=output) as process,
    ):
        try:
            deadline = time.monotonic() + 500
            while "running on" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def test_transformers_serve_gives_the_replies_and_findings_of_the_local_weights(served, assistant):
    def replies(report):
        lines = Path(report.folder, report.findings[0].evidence).read_text().splitlines()
        return [
            (row["id"], row["reply"], row["refused"]) if "refused" in row else row["reply"]
            for row in map(json.loads, lines)
        ]

    options = {"limit": 6, "quiet": True}
    hosted = truing.check("policy", served, model=str(assistant()), **options)
    local = truing.check("policy", assistant(), **options)
    assert replies(hosted) == replies(local)
    assert hosted.findings[0].metrics == local.findings[0].metrics
    assert (hosted.usage[0].calls, hosted.usage[0].uncounted_calls) == (12, 0)
    with pytest.raises(InputError, match="has no model called 'other'"):
        truing.check("policy", served, model="other", **options)
    (too_long,) = truing.load(served, model=str(assistant())).reply([Prompt.of("word " * 600)], 8)
    assert "context" in too_long.unscored
