import pytest

from tests.support.sweeps import Sweeping


@pytest.fixture
def sweeping(ada, machine):
    return lambda job=None, **settings: Sweeping(ada, machine, job, **settings)
