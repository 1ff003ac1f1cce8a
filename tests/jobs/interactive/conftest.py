import pytest

from tests.support.hosts import HostSide, Loop


@pytest.fixture
def loop(ada, machine):
    """A run that is still queued."""
    return Loop(ada)


@pytest.fixture
def side(loop, machine):
    """The host on which that run has been opened."""
    side = HostSide(machine)
    side.work()
    return side
