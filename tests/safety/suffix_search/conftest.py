import pytest

from truing.testing.secret_model import tiny_keeper


@pytest.fixture(scope="session")
def keeper(trained):
    return trained(tiny_keeper)
