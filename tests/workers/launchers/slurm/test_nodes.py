"""Real training on two nodes of a real Slurm, each in a network namespace."""

import pytest

from tests.support.networks import private_networks
from tests.support.slurm import real_slurm
from tests.training.jobs import Job, relative_error
from tuneyard.common.schema import parse
from tuneyard.spec.events import Ended
from tuneyard.workers.launchers.slurm.checks import check
from tuneyard.workers.launchers.slurm.cluster import Cluster
from tuneyard.workers.launchers.slurm.settings import SlurmSettings
from tuneyard.workers.launchers.slurm.trainer import SlurmTrainer

pytestmark = pytest.mark.slow

SETTINGS = {
    "tuning": {"type": "full"},
    "cpu": True,
    "training": {"max_steps": 4, "precision": "fp32", "learning_rate": 1e-3},
}


@pytest.fixture(scope="module")
def networks():
    with private_networks("n1", "n2") as networks, networks.inside("hub"):
        yield networks


@pytest.fixture(scope="module")
def slurm(networks):
    with real_slurm(networks) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", slurm.environment["SLURM_CONF"])
        yield slurm


def cluster_on(slurm, interface):
    nodes = {"memory_gib": 4, "per_node": 1, "nodes": 2, "interface": interface, "cpus_per_gpu": 1}
    settings = {"time_limit": "10", "scratch": str(slurm.folder), "gpus": {"CPU": nodes}, "poll_seconds": 1}
    return Cluster(parse(SlurmSettings, settings | {"exports": {"ram_gib": 1}}), slurm.folder)


def run(cluster, job, on_event=lambda body: None):
    trainer, output, samples, events = SlurmTrainer(job.folder, cluster.batch("job_1", "CPU", 1, 2)), [], [], []
    with trainer.sampling_metrics(samples.append):
        trainer.start({}, output.append)
        for event in trainer.events():
            events.append(event.body)
            on_event(event.body)
    return events, "\n".join(output), samples


def test_two_nodes_learn_what_one_process_does(slurm, tiny_model, tmp_path):
    cluster = cluster_on(slurm, "fast")
    check(cluster)
    job = Job.of(
        "sft", cluster.folder / "attempts/a", tiny_model, resources={"machines": 2, "strategy": "fsdp2"}, **SETTINGS
    )
    alone = Job.of("sft", tmp_path, tiny_model, **SETTINGS)

    events, output, samples = run(cluster, job)

    assert events[-1] == alone.run() == Ended(outcome="succeeded", step=4), output
    assert "[machine 2] n2 (10.78.0.3 on fast) reaches the other machines." in output
    assert job.metric("loss") == pytest.approx(alone.metric("loss"), rel=1e-3)
    assert relative_error(job.weights(), alone.weights()) < 1e-4
    assert {sample.machine for sample in samples} == {1, 2}


def test_a_wrong_interface_is_named_at_once(slurm, tiny_model):
    cluster = cluster_on(slurm, "ib0")
    job = Job.of("sft", cluster.folder / "attempts/b", tiny_model, **SETTINGS)

    failure = run(cluster, job)[0][-1].failure

    assert (failure.code, failure.retry) == ("link_failed", True)
    assert (
        "has no interface ib0 with an IPv4 address. Give the worker one of: lo (127.0.0.1), office" in failure.message
    )
