import pytest

from truing.testing.secret_model import tiny_secret_model


@pytest.fixture(scope="session")
def secret_model(trained):
    return trained(tiny_secret_model)
