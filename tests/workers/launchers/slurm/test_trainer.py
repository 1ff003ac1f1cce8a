"""Batch jobs on a real Slurm. The trainer's program is a few lines that step, save and stop as the real one does."""

import os
import sys
import threading
import time

import pytest

from tests.support.processes import wait_for
from tuneyard.common.errors import UserError
from tuneyard.spec.events import Ended, Log
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.launchers.slurm import commands
from tuneyard.workers.launchers.slurm.checks import check
from tuneyard.workers.launchers.slurm.commands import SlurmRefusedError
from tuneyard.workers.launchers.slurm.trainer import SlurmTrainer

pytestmark = pytest.mark.slow

PYTHON = """
import sys
from tuneyard.workers.launchers import local
from tuneyard.workers.launchers.slurm import node

local.command_on_ranks = lambda ranks, module, *rest, among: [sys.executable, sys.argv[0] + ".program", *rest]
sys.argv[1:] = sys.argv[-1:]
node.main()
"""
PROGRAM = """
import json, os, pathlib, signal, sys, time
root, signals = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))

def emit(**body):
    with (root / "events.jsonl").open("a") as file:
        print(json.dumps({"number": 1, "body": body}), file=file)

print("Given", *(os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "WANDB_API_KEY", "SITE")))
print("Operator's", [name for name, value in os.environ.items() if value == "the-operators"])
if not os.environ.get("LOADS_FOR_EVER"):
    emit(type="plan", first_step=1, total_steps=9)
while not (signals or (root / "stop").exists() or (root / "finish").exists()):
    time.sleep(0.1)
if not os.environ.get("LOADS_FOR_EVER"):
    emit(type="checkpoint_saved", step=3, seconds=7)
emit(type="ended", outcome="succeeded" if (root / "finish").exists() else "stopped", step=3)
"""


class Run:
    """Drives a trainer as its supervisor's working thread does."""

    def __init__(self, cluster, name, gpus, secrets):
        self.folder = WorkFolder(cluster.folder / "attempts" / name)
        self.folder.root.mkdir(parents=True)
        self.trainer = SlurmTrainer(self.folder, cluster.batch("job_1", "H100", gpus))
        self.output, self.events, self.error = [], [], None
        self._thread = threading.Thread(target=self._work, args=[secrets], daemon=True)
        self._thread.start()

    def _work(self, secrets):
        try:
            self.trainer.start(secrets, self.output.append)
            for event in self.trainer.events():
                self.events.append(event.body)
        except Exception as error:
            self.error = error

    def until(self, condition, what):
        wait_for(lambda: condition() or not self._thread.is_alive(), what)
        assert condition(), (self.error, self.events, self.output)
        return self

    def waits_because(self, text):
        return self.until(lambda: text in (self.trainer.waiting_reason or ""), f"the reason {text}")

    def running(self):
        return self.until(lambda: any("Given" in line for line in self.output), "the program")

    @property
    def job_id(self):
        return self.trainer._job.id

    @property
    def log(self):
        return "\n".join(event.message for event in self.events if isinstance(event, Log))

    def join(self):
        wait_for(lambda: not self._thread.is_alive(), "the attempt's end")

    def ended(self):
        self.join()
        assert self.error is None
        [ended] = [event for event in self.events if isinstance(event, Ended)]
        return ended


@pytest.fixture
def start(slurm, make_cluster, tmp_path):
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python.program").write_text(PROGRAM)
    runs = []

    def start(gpus=1, secrets=None, **settings):
        cluster = make_cluster(**{"python": f"{sys.executable} {tmp_path}/python"} | settings)
        runs.append(Run(cluster, f"attempt{len(runs)}", gpus, secrets or {}))
        return runs[-1]

    yield start
    for run in runs:
        run.trainer.kill()


def test_a_job_waits_for_its_gpus_and_gets_slurms_with_its_key_and_the_setup(start, slurm, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    other = slurm.submit("--gres=gpu:1")
    # As a login shell's profile would.
    exported = [f"export {name}=the-operators" for name in ("WANDB_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY")]
    run = start(gpus=2, secrets={"WANDB_API_KEY": "the-wandb-key"}, setup=["export SITE=campus", *exported])

    run.waits_because("enough free GPUs")
    slurm.run("scancel", other)
    run.running()
    assert "the-wandb-key" not in slurm.run("scontrol", "show", "job", run.job_id)
    (run.folder.root / "finish").touch()

    assert run.ended().outcome == "succeeded"
    assert "Given 0,1 [hidden] campus" in run.output
    assert run.trainer.waiting_reason is None
    files = [path for path in run.folder.root.rglob("*") if path.is_file()]
    assert not [path for path in files if b"the-wandb-key" in path.read_bytes()]
    assert "Operator's []" in run.output
    monkeypatch.delenv("SQUEUE_PARTITION")
    wait_for(lambda: not slurm.live_jobs(), "the job to leave")
    assert slurm.state(run.job_id) == "COMPLETED"


def test_attempts_share_each_look_at_the_queue_and_a_kill_cancels_only_its_own(start, slurm, monkeypatch):
    slurm.set_partition("State=DOWN")
    runs = [start().waits_because("partition is closed") for _ in range(4)]
    calls, run = [], commands.run
    monkeypatch.setattr(commands, "run", lambda *command, **more: calls.append(time.time()) or run(*command, **more))

    wait_for(lambda: len(calls) >= 5, "five looks")
    assert calls[4] - calls[0] > 3 * 0.5
    runs[0].trainer.kill()

    assert [slurm.state(run.job_id) for run in runs] == ["CANCELLED", "PENDING", "PENDING", "PENDING"]


def test_a_job_that_can_never_start_is_cancelled_and_names_the_setting(start, slurm):
    run = start(time_limit="2:00:00").waits_because("longer than is allowed")

    failure = run.ended().failure

    assert (failure.code, failure.retry, slurm.state(run.job_id)) == ("slurm_never_starts", False, "CANCELLED")
    assert "lower time_limit" in failure.message


def test_a_refusal_fails_at_once_but_a_draining_partition_is_waited_for(start, slurm):
    refused = start(h100={"partition": "gone"})
    refused.join()
    assert isinstance(refused.error, UserError)
    assert "Invalid partition name" in refused.error.message

    slurm.set_partition("State=DRAIN")
    run = start().waits_because("takes no job just now")
    slurm.set_partition("State=UP")
    run.running()


def test_training_and_submitting_outlast_the_controller(start, slurm):
    first = start().running()
    slurm.daemons["slurmctld"].stop()

    second = start().waits_because("Slurm does not answer")
    (first.folder.root / "finish").touch()
    assert first.ended().outcome == "succeeded"
    slurm.start_controller()

    second.running()


def test_a_job_that_slurm_took_without_answering_is_not_submitted_again(start, slurm, monkeypatch):
    run = commands.run

    def lose_the_answer(*command, **more):
        answer = run(*command, **more)
        if command[0] == "sbatch":
            raise commands.SlurmUnavailableError("Socket timed out on send/recv operation.")
        return answer

    monkeypatch.setattr(commands, "run", lose_the_answer)

    assert [start().running().job_id] == slurm.live_jobs()


def test_a_failing_setup_line_is_quoted(start):
    failure = start(setup=["module-that-is-missing load cuda"]).ended().failure

    assert failure.code == "slurm_setup_failed"
    assert "module-that-is-missing: command not found" in failure.message


def test_slurms_preemption_saves_and_is_no_failure(start, slurm):
    run = start().running()

    slurm.submit("--partition=urgent", "--cpus-per-task=8")

    assert (run.ended().outcome, run.trainer.stop_reason) == ("stopped", "preempted")
    assert "checkpoint_saved" in [event.type for event in run.events]


def test_a_suspended_job_waits_and_one_cancelled_on_the_cluster_says_so(start, slurm):
    run = start().running()

    slurm.run("scontrol", "suspend", run.job_id)
    run.waits_because("suspended")
    slurm.run("scontrol", "resume", run.job_id)
    run.until(lambda: run.trainer.waiting_reason is None, "the job to go on")
    slurm.run("scancel", run.job_id)

    assert run.ended().failure.code == "slurm_cancelled"


def test_a_failed_node_is_named_and_the_job_retried(start, slurm):
    run = start().running()

    slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=DOWN", "Reason=test")
    failure = run.ended().failure
    slurm.run("scontrol", "update", f"NodeName={slurm.node}", "State=RESUME")

    assert (failure.code, failure.retry) == ("node_failed", True)
    assert f"its node {slurm.node} failed" in failure.message


def test_a_limit_that_comes_while_loading_fails_for_good(start, slurm):
    run = start(setup=["export LOADS_FOR_EVER=1"]).running()

    slurm.run("scontrol", "update", f"JobId={run.job_id}", "EndTime=now+2")

    failure = run.ended().failure
    assert (failure.code, failure.retry) == ("time_limit_too_short", False)


def test_a_worker_cancels_its_own_leftovers_and_no_other_job(start, slurm, make_cluster):
    slurm.set_partition("State=DOWN")
    wanted, left, others = [start(home=home).waits_because("pending") for home in ("home", "home", "another")]
    stranger = slurm.submit()
    restarted = make_cluster()

    wait_for(lambda: restarted.cancel_leftovers(lambda: {wanted.folder.root}), "the leftovers to go")

    assert sorted(slurm.live_jobs()) == sorted([wanted.job_id, others.job_id, stranger])
    assert not left.folder.root.exists()


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"h100": {"partition": "gone"}}, "Check gpus.H100.partition"),
        ({"h100": {"gres": "fpga"}}, "Check gpus.H100.gres"),
        ({"h100": {"per_node": 4}}, "4 × H100: .* Check the GPUs, CPUs and RAM under gpus.H100"),
        ({"time_limit": "1-00"}, "Lower time_limit"),
        ({"exports": {"ram_gib": 500}}, "an export: .* under exports"),
        ({"sbatch": ["--no-such-option"]}, "Check the options under sbatch"),
        ({"scratch": os.devnull}, "scratch: Cannot write"),
        ({"python": "/no/python"}, "python: /no/python is not a program"),
        ({"models": "/no/models"}, "models: /no/models is not a folder"),
        ({"setup": ["module load 'cuda"]}, "setup: These lines are not valid bash"),
    ],
)
def test_a_setting_that_the_cluster_would_refuse_stops_the_worker_with_its_fix(slurm, make_cluster, settings, fix):
    with pytest.raises(UserError, match=fix):
        check(make_cluster(**settings))


def test_the_check_submits_nothing_and_passes_while_the_partition_is_closed(slurm, make_cluster):
    for state in ("UP", "DOWN", "DRAIN"):
        slurm.set_partition(f"State={state}")
        assert check(make_cluster()).endswith("@test")

    assert slurm.live_jobs() == []


def test_a_site_that_forbids_mem_or_jobs_without_a_gpu_can_have_a_worker(slurm, make_cluster, monkeypatch):
    run = commands.run

    def under_the_sites_rules(*command, **options):
        if command[0] == "sbatch" and any(word.startswith("--mem=") for word in command):
            raise SlurmRefusedError("Requesting memory by node is not supported.")
        if command[0] == "sbatch" and not any(word.startswith("--gres=") for word in command):
            raise SlurmRefusedError("QOSMinGRES.")
        return run(*command, **options)

    monkeypatch.setattr(commands, "run", under_the_sites_rules)

    with pytest.raises(UserError, match="set ram_option to mem-per-cpu or none"):
        check(make_cluster())
    with pytest.raises(UserError, match=r"set exports\.gres to gpu, or exports\.enabled to false"):
        check(make_cluster(ram_option="none"))
    per_cpu = make_cluster(ram_option="mem-per-cpu", exports={"gres": "gpu", "cpus": 2, "ram_gib": 1})
    without_exports = make_cluster(ram_option="none", exports={"enabled": "false"})
    assert check(per_cpu) == check(without_exports)
    assert {"--mem-per-cpu=512M", "--gres=gpu:1"} < set(per_cpu.batch("export_1", None, 0).options())
    assert without_exports.ram.total == 0
