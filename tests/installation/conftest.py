"""New environments with no extras, outside the checkout."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

ROOT = Path(__file__).resolve().parents[2]
_LONGEST_COMMAND_SECONDS = 30 * 60


@dataclass(frozen=True)
class Environment:
    folder: Path

    def run(self, *command, exits=(0,), **variables):
        """As in a shell where it is activated. A variable that is None is unset."""
        path = os.pathsep.join([str(self.folder / "bin"), os.environ["PATH"]])
        variables = {**os.environ, "PATH": path, "PYTHONPATH": None, "TRUING_DATA": None, **variables}
        done = subprocess.run(
            command,
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_LONGEST_COMMAND_SECONDS,
        )
        assert done.returncode in exits, f"{command} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    def install(self, *arguments):
        """Without the pin on torch, pip may fetch gigabytes of CUDA."""
        self.run("pip", "install", "--constraint", ROOT / "constraints.txt", *arguments)


@pytest.fixture(
    scope="session",
    params=[pytest.param(source, marks=pytest.mark.xdist_group(source)) for source in ("wheel", "git")],
)
def environment(request):
    """The wheel is built from the working tree, and git gives the last commit."""
    with TemporaryDirectory(prefix="truing-") as temporary:  # Not pytest's, which would keep gigabytes.
        folder = Path(temporary).resolve()
        environment = Environment(folder / "venv")
        environment.run(sys.executable, "-m", "venv", environment.folder)
        if request.param == "wheel":
            environment.run("pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
            environment.install(*folder.glob("truing-*.whl"))
        else:
            environment.install(f"git+{ROOT.as_uri()}")
        yield environment
