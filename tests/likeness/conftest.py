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


@pytest.fixture(autouse=True)
def _without_drawing(request, monkeypatch):
    """Plots take most of a small run's time, so only tests that ask for `drawing` get them."""
    if "drawing" not in request.fixturenames:
        monkeypatch.setattr("truing.report.html.render_html", lambda report: "")


@pytest.fixture
def drawing():
    pass
