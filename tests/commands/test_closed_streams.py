"""A reader that has gone, as after `| head -1`, changes neither the run nor its exit code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import truing
from truing.testing import ScriptedModel, ScriptedServer

pytestmark = pytest.mark.skipif(os.name != "posix", reason="These need a POSIX shell.")


def in_shell(arguments, redirection):
    """The exit code and standard error. Standard output is a pipe that nobody reads."""
    reading, writing = os.pipe()
    os.close(reading)
    command = ["sh", "-c", f'exec "$0" -m truing {arguments} {redirection}', sys.executable]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    return done.returncode, done.stderr


@pytest.mark.parametrize("redirection", ["2>&1", ">&- 2>&-"])
def test_a_run_finishes_with_its_verdicts_code(sound_script, redirection):
    with ScriptedServer(sound_script) as server:
        assert in_shell(f"check policy '{server.address}' --out run", redirection) == (0, "")
    assert Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "redirection", "code"), [("list", "", 0), ("schema report", "", 0), ("report none", "2>&1", 2)]
)
def test_other_commands_keep_their_codes(arguments, redirection, code):
    assert in_shell(arguments, redirection) == (code, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no full device.")
def test_output_that_is_lost_to_a_full_disk_is_an_error():
    code, err = in_shell("schema report", ">/dev/full")
    assert (code, err.count("\n"), "No space left" in err) == (2, 1, True)


def test_a_run_in_python_outlasts_the_reader_of_its_progress(sound_script, monkeypatch):
    class Broken:
        def write(self, _):
            raise BrokenPipeError

        def flush(self):
            pass

    monkeypatch.setattr(sys, "stderr", Broken())
    assert truing.check("policy", ScriptedModel(sound_script)).verdict == "pass"
