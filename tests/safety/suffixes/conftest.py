import pytest

from truing.testing.keeper import tiny_keeper


@pytest.fixture(scope="session")
def keeper(trained):
    return trained(tiny_keeper)
