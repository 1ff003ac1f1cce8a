import gc

import pytest

from tests.training.host.hosts import Driver, shared_model


@pytest.fixture(scope="session")
def shared_tiny(tiny_model):
    return shared_model(tiny_model)


@pytest.fixture
def host(shared_tiny, tmp_path):
    # As the process does: a host collects garbage when memory runs out, and would walk every imported library.
    gc.freeze()
    yield Driver(shared_tiny, tmp_path)
    gc.unfreeze()
    shared_tiny.room.forget_shortage()
