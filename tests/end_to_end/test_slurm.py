"""`tuneyard worker --slurm` as an ordinary user, with a real server, a real Slurm and real training."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import psutil
import pytest

from tests.support import hub as hub_names
from tests.support.platforms import Embedded, signed_in
from tests.support.processes import Program, clean_environment, command_of, is_alive, wait_for
from tests.support.rest import chat_rows, loss_of_model
from tests.support.slurm import ordinary_user, real_slurm

pytestmark = pytest.mark.slow

STEPS = 120
TRAINING = {"max_steps": STEPS, "learning_rate": 1e-3}
AWKWARD_NAME = 'it\'s "$(touch ran)" `touch ran`; touch ran #SBATCH -p urgent %j'
WANDB_KEY = "0123456789" * 4


class LoginNode:
    def __init__(self, slurm, platform, tiny_model, hub):
        self.folder = slurm.folder / "user"
        self.token = (platform.home / "worker_token").read_text().strip()
        self.user, python, environment = ordinary_user()
        shutil.copytree(tiny_model, self.folder / "models/tiny")
        (self.folder / "home").mkdir()
        h100 = {"gres": "gpu:h100", "memory_gib": 80, "per_node": 2, "at_once": 3, "cpus_per_gpu": 1}
        settings = {
            "time_limit": "30",
            "scratch": "$HOME/scratch",
            "models": "~/models",
            "hub_cache": "~/hub",
            "exports": {"ram_gib": 8},
            # These GPUs exist only in Slurm's books, and a trainer that finds none would refuse the job.
            "setup": ["""sed -i 's/"cpu": *false/"cpu": true/' task.json"""],
        }
        settings |= {"gpus": {"H100": h100 | {"ram_gib_per_gpu": 4}}, "poll_seconds": 1, "orphan_seconds": 10}
        (self.folder / "home/slurm.yaml").write_text(json.dumps(settings))
        for path in [self.folder, *self.folder.rglob("*")] if self.user else []:
            shutil.chown(path, self.user)
        self._command = [python, "-m", "tuneyard", "worker", "--slurm", "--server", platform.url]
        self._command += ["--home", self.folder / "home"]
        environment |= {"TUNEYARD_WORKER_TOKEN": self.token, "WANDB_MODE": "offline", "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {"HOME": self.folder, "LOGNAME": "ada", "TMPDIR": "/tmp"}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": 1}
        self._environment = clean_environment(**slurm.environment, **environment)

    def start(self):
        log = self.folder / "worker.log"
        joins = log.read_text().count("ada@test joined") if log.exists() else 0
        self.worker = Program(self._command, log, self._environment, user=self.user)
        self.worker.wait_until(lambda: log.read_text().count("ada@test joined") > joins, "the worker")

    def work_folders(self):
        return list(self.folder.glob("scratch/*/attempts/*/"))


@pytest.fixture(scope="module")
def slurm():
    with real_slurm() as slurm:
        yield slurm


@pytest.fixture(scope="module")
def platform(tmp_path_factory, hub):
    """Its own worker has no GPU and no model folder, and so gets no work."""
    platform = Embedded(
        tmp_path_factory.mktemp("slurm"),
        tmp_path_factory.mktemp("no-models"),
        HF_ENDPOINT=hub.url,
        HF_HUB_DISABLE_XET=1,
    )
    try:
        yield platform.start()
    finally:
        platform.program.kill()


@pytest.fixture(scope="module")
def login(slurm, platform, tiny_model, hub):
    login = LoginNode(slurm, platform, tiny_model, hub)
    try:
        login.start()
        yield login
    finally:
        login.worker.kill()


@pytest.fixture(scope="module")
def rest(platform, login):
    return platform.rest


@pytest.fixture(scope="module")
def submit(rest):
    dataset = rest.upload(chat_rows())
    return lambda gpus=1, **spec: rest.submit(dataset, resources={"gpu_type": "H100", "gpus": gpus}, **spec)


@pytest.fixture(scope="module")
def twin(rest, submit):
    job_id = submit(training=TRAINING)
    rest.succeeded(job_id)
    return job_id


@pytest.fixture(autouse=True)
def _undo_disturbances(slurm, login):
    yield
    slurm.clear()
    if login.worker.process.poll() is not None:
        login.start()


def pending(rest, job_id, words="partition is closed"):
    """Slurm's id for the job, once the job shows why it waits."""
    job = rest.wait(job_id, lambda job: words in (job["waiting_reason"] or ""))
    assert job["status"] == "queued"
    return re.search(r"Slurm job (\d+)", job["waiting_reason"])[1]


def trainer_of(login):
    def find():
        for process in psutil.process_iter():
            command = command_of(process)
            if "tuneyard.training" in command and any(str(login.folder) in part for part in command):
                return process
        return None

    return wait_for(find, "the trainer")


@contextlib.contextmanager
def held_after_a_step(login, rest, job_id):
    """Keeps the trainer from finishing before the block's disturbance has reached it as a request to stop."""
    trainer = trainer_of(login)
    folder = Path(next(part for part in trainer.cmdline() if str(login.folder) in part))
    wait_for(lambda: '"type":"step"' in (folder / "events.jsonl").read_text(), "a step")
    trainer.suspend()
    # A supervisor that has not yet read of any training has nothing to save, and kills the trainer instead.
    rest.wait(job_id, lambda job: job["phase"] == "training")
    yield trainer, folder
    wait_for((folder / "stop").exists, "the request to stop")
    trainer.resume()


def test_a_job_that_meets_the_time_limit_and_loses_its_worker_ends_with_its_twins_weights(
    slurm, login, rest, submit, twin
):
    job_id = submit(name=AWKWARD_NAME, training=TRAINING, tracking={"wandb": {"api_key": WANDB_KEY}})

    with held_after_a_step(login, rest, job_id) as (trainer, folder):
        [slurm_id] = slurm.live_jobs()
        on_record = slurm.run("scontrol", "show", "job", slurm_id) + (folder / "slurm/job.sh").read_text()
        environment = trainer.environ()
        assert not [text for text in ("touch", WANDB_KEY) if text in on_record]
        assert not [value for value in environment.values() if login.token in value or "touch ran" in value]
        assert (environment["SLURM_JOB_ID"], environment["CUDA_VISIBLE_DEVICES"]) == (slurm_id, "0")
        assert trainer.username() == (login.user or psutil.Process().username())
        assert login.worker.descendant("tuneyard.training") is None
        files = [path for path in login.folder.rglob("*") if path.is_file()]
        assert not [path for path in files if WANDB_KEY.encode() in path.read_bytes()]
        slurm.run("scontrol", "update", f"JobId={slurm_id}", "EndTime=now+200")
    wait_for(lambda: not is_alive(trainer), "the trainer to save and exit")

    with held_after_a_step(login, rest, job_id):
        login.worker.process.kill()
    wait_for(lambda: rest.log(job_id).count("will continue from step") == 2, "the hand-back")
    wait_for(lambda: not slurm.live_jobs(), "the batch job to end")
    login.start()

    rest.succeeded(job_id)
    assert "Slurm's time limit is" in rest.log(job_id)
    assert "failed" not in rest.log(job_id)
    assert slurm.state(slurm_id) == "COMPLETED"
    assert [entry["step"] for entry in rest.all(f"jobs/{job_id}/metrics")] == list(range(1, STEPS + 1))
    assert rest.weights_sha256(job_id) == rest.weights_sha256(twin)
    assert not list(slurm.folder.rglob("ran"))


def test_a_killed_supervisor_a_pause_and_a_cancel_each_take_a_job_out_of_slurm(slurm, login, rest, submit):
    slurm.set_partition("State=DOWN")
    job_id = submit(training=TRAINING)
    abandoned = pending(rest, job_id)

    login.worker.descendant("tuneyard.workers.supervisor").kill()
    wait_for(lambda: slurm.state(abandoned) == "CANCELLED", "the worker's scancel")
    [first] = wait_for(slurm.live_jobs, "another batch job")
    rest.call("POST", f"jobs/{job_id}/pause")
    wait_for(lambda: slurm.state(first) == "CANCELLED", "scancel")
    rest.call("POST", f"jobs/{job_id}/resume")
    [second] = wait_for(slurm.live_jobs, "another batch job")
    slurm.set_partition("State=UP")
    trainer = trainer_of(login)
    rest.wait(job_id, lambda job: job["status"] == "running")
    rest.call("POST", f"jobs/{job_id}/cancel")

    wait_for(lambda: not is_alive(trainer) and slurm.state(second) == "CANCELLED", "scancel")
    wait_for(lambda: not login.work_folders(), "the work folder to go")


def test_a_dead_login_node_leaves_no_gpu_held_and_its_restart_no_job_pending(slurm, login, rest, submit):
    stranger = slurm.submit("--gres=gpu:1")
    running = submit(training={"max_steps": 1_000_000})
    trainer = trainer_of(login)
    waiting = submit(gpus=2, training=TRAINING)
    left_over = pending(rest, waiting, "enough free GPUs")

    # All at one instant, or a supervisor would notice its worker's death and tidy up.
    for process in login.worker.descendants():
        with contextlib.suppress(psutil.Error):
            process.suspend()
    login.worker.kill()

    wait_for(lambda: not is_alive(trainer) and set(slurm.live_jobs()) == {stranger, left_over}, "the orphan to end")
    for job_id in (running, waiting):
        rest.call("POST", f"jobs/{job_id}/cancel")
    login.start()
    wait_for(lambda: slurm.live_jobs() == [stranger], "the leftover to be cancelled")


def test_a_hub_model_is_fetched_on_the_login_node_and_trained_on_two_gpus(platform, login, rest, submit):
    with signed_in(platform.url, "admin", platform.credentials["password"]) as browser:
        browser.post("/account/secrets/hub", data={"value": hub_names.TOKEN})
    job_id = submit(model=hub_names.GATED, gpus="all", training={"max_steps": 3})

    rest.succeeded(job_id)

    assert "The 2 devices work together" in rest.log(job_id)
    assert rest.all(f"jobs/{job_id}/machine")
    assert list(login.folder.glob("hub/*/snapshots/*/model.safetensors"))


def test_an_export_runs_as_a_batch_job_without_a_gpu(slurm, rest, twin, tiny_model, tmp_path):
    export = rest.exported(sources=[{"id": twin}])

    listed = slurm.run("squeue", "--noheader", "--states=all", "--format=%k %b %m").splitlines()
    assert f"{export['id']} N/A 8G" in listed
    assert loss_of_model(rest.download(export["id"], tmp_path, "exports")) < loss_of_model(tiny_model)
