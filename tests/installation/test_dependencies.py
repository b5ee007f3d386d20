"""What `pyproject.toml` declares, against what the source imports and what its errors say."""

import ast
import shlex
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from truing.core.extras import EXTRAS, install_line

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OPTIONAL = {name: listed for name, listed in PROJECT["optional-dependencies"].items() if name not in ("all", "dev")}


def names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def providers():
    return {module: set(map(canonicalize_name, found)) for module, found in packages_distributions().items()}


def test_every_imported_library_is_declared(providers):
    declared = names(PROJECT["dependencies"]).union(*map(names, OPTIONAL.values()))
    imported = {module for file in (ROOT / "src").rglob("*.py") for module in imported_by(file)}
    libraries = imported - sys.stdlib_module_names - {"truing"}
    assert "torch" in libraries
    assert {module for module in libraries if not declared & providers.get(module, set())} == set()


def test_each_extra_has_an_install_line_that_brings_the_missing_module_and_no_other_extra(providers):
    assert {extra for _, extra in EXTRAS.values()} == set(OPTIONAL)
    for module, (_, extra) in EXTRAS.items():
        pip, install, *packages = shlex.split(install_line(extra))
        assert (pip, install) == ("pip", "install")
        assert providers[module] <= names(packages) <= names(OPTIONAL[extra])
