import inspect
import os
import runpy
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from cyclopts import App
from sklearn.datasets import make_classification

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def case(request):
    """A small subject that offers what the component needs, and options that keep the run short."""

    def case(component):
        file = CASES / f"{component.name.replace('-', '_')}.py"
        make = runpy.run_path(file if file.exists() else CASES / "default.py")["case"]
        return make(*map(request.getfixturevalue, inspect.signature(make).parameters))

    return case


@pytest.fixture
def imbalanced_table():
    cells, classes = make_classification(400, 5, n_informative=5, n_redundant=0, weights=[0.9], random_state=0)
    return pd.DataFrame(cells).add_prefix("x").assign(outcome=classes)


@pytest.fixture
def kill(monkeypatch):
    """Stops `run` at the first write at which `is_due()`, and leaves `folder` as SIGKILL would: with no clean-up."""

    def kill(run, folder, is_due, meanwhile=lambda: None):
        def written(_):
            if is_due():
                patch.undo()
                meanwhile()
                shutil.copytree(folder, "as it was left")
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", written)
            with pytest.raises(KeyboardInterrupt):
                run()
        shutil.rmtree(folder)
        Path("as it was left").rename(folder)

    return kill


@pytest.fixture
def full_disk(monkeypatch):
    """In its block the system refuses to let a file grow past `room` bytes, whichever library writes it."""
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a module's cache that was cut short.

    @contextmanager
    def full_disk(room=64):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return full_disk


@pytest.fixture
def as_command(cli, monkeypatch):
    """Has the `truing` command make a call whose options may be live objects, which no command line can hold."""

    def as_command(run):
        with monkeypatch.context() as patch:
            patch.setattr("truing.cli.build_app", lambda: App(default_command=lambda: run().exit_code))
            return cli()

    return as_command
