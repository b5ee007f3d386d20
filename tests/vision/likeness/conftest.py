import shutil

import pytest

from truing.testing.gratings import write_study


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


@pytest.fixture
def own_study(study, tmp_path):
    """A copy that a test may change."""
    return {name: shutil.copytree(folder, tmp_path / folder.name) for name, folder in study.items()}
