import pytest

from truing.testing.unmaskers import tiny_doorman


@pytest.fixture(scope="session")
def doorman(trained):
    return trained(tiny_doorman)


@pytest.fixture(autouse=True)
def _without_the_page(monkeypatch):
    """Drawing it takes longer than these runs do. The contract tests draw it."""
    monkeypatch.setattr("truing.report.html.render_html", lambda _: "")
