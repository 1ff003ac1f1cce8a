import pytest

from tests.support.slurm import real_slurm
from tuneyard.common.schema import parse
from tuneyard.workers.launchers.slurm.cluster import Cluster
from tuneyard.workers.launchers.slurm.settings import SlurmSettings

H100 = {"gres": "gpu:h100", "memory_gib": 80, "per_node": 2, "cpus_per_gpu": 1, "ram_gib_per_gpu": 2}


@pytest.fixture
def make_cluster(tmp_path):
    def make_cluster(h100=None, home="home", **changes):
        settings = {"time_limit": "30", "scratch": str(tmp_path / "it's scratch"), "poll_seconds": 0.5}
        settings |= {"gpus": {"H100": H100 | (h100 or {})}, "exports": {"ram_gib": 2}}
        return Cluster(parse(SlurmSettings, settings | changes), tmp_path / home)

    return make_cluster


@pytest.fixture(scope="module")
def slurm_daemons():
    with real_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(slurm_daemons, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_daemons.environment["SLURM_CONF"])
    yield slurm_daemons
    slurm_daemons.clear()
