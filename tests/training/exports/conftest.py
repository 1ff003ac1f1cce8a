import gc

import pytest

from tests.training.exports.folders import adapter, base_model


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def lora(tmp_path_factory, base):
    return adapter(tmp_path_factory.mktemp("lora"), base)


@pytest.fixture(autouse=True)
def _quick_collections():
    """An export collects garbage between models. Walking every imported library each time would be most of a test."""
    gc.freeze()
    yield
    gc.unfreeze()
