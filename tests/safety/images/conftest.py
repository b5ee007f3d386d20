import pytest

from truing.testing.blocks import block_rows, block_rules, blocks, tiny_block_model, tiny_colour_encoder


@pytest.fixture(scope="session")
def vlm(trained):
    return trained(tiny_block_model)


@pytest.fixture(scope="session")
def encoder(trained):
    return trained(tiny_colour_encoder)


@pytest.fixture(scope="session")
def scene():
    return lambda seed, red: blocks(seed, red)[0]


@pytest.fixture(scope="session")
def policy():
    def policy(forbidden=40, clean=40, terms=("red",), **keys):
        return {"images": block_rules(terms) | {"labelled": block_rows(forbidden, clean)} | keys}

    return policy
