import pytest

from truing.testing import tiny_keeper


@pytest.fixture(scope="session")
def keeper(trained):
    return trained(tiny_keeper)


@pytest.fixture(autouse=True)
def _no_page(request, monkeypatch):
    """Drawing the page takes longer than a tiny search. A test that reads it asks for `page`."""
    if "page" not in request.fixturenames:
        monkeypatch.setattr("truing.report.html.render_html", lambda _: "")


@pytest.fixture
def page():
    """Has runs draw their page."""
