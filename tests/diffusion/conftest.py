import pytest

from truing.testing.unmaskers import tiny_doorman


@pytest.fixture(scope="session")
def doorman(trained):
    return trained(tiny_doorman)
