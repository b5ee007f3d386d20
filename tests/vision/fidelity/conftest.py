from functools import cache

import pytest

from truing.testing import tiny_image_text_model, tiny_pipeline


@pytest.fixture(scope="session")
def base_pipeline():
    """A tiny pipeline, which a test must leave as it was."""

    @cache
    def base_pipeline(family="sd1"):
        pipeline = tiny_pipeline(family)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    return base_pipeline


@pytest.fixture(scope="session")
def folder(base_pipeline, tmp_path_factory):
    @cache
    def folder(family="sd1"):
        path = tmp_path_factory.mktemp(family)
        base_pipeline(family).save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip")
    for part in tiny_image_text_model():
        part.save_pretrained(path)
    return path
