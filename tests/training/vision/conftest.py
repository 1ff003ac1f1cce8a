from functools import cache

import pytest

from tests.training.vision.seeing import seeing_folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny model, by its type."""
    return cache(lambda name: seeing_folder(name, tmp_path_factory.mktemp(name)))
