"""The experiments and benchmarks take too long to run here, but a renamed module or function shows on import."""

import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("folder", ["experiments", "benchmarks"])
def test_every_script_imports(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / folder)
    scripts = [file for file in (ROOT / folder).glob("*.py") if not file.stem.endswith("_peer")]
    assert scripts
    try:
        for script in scripts:
            assert runpy.run_path(str(script))["__doc__"], f"{script.name} does not say what it is for"
    finally:
        for script in scripts:  # They import one another, and each folder has a `common`.
            sys.modules.pop(script.stem, None)
