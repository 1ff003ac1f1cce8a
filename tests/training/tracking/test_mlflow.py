"""Against MLflow's own server."""

import os
import threading
from contextlib import contextmanager

import httpx
import pytest

from tests.support import services
from tests.support.http_server import serving
from tests.support.peers import python_of
from tests.support.processes import Program, free_ports, wait_for
from tests.training.jobs import CHATS, Job
from tuneyard.common.addresses import AddressPolicy
from tuneyard.spec.events import Evaluated, Step, TrackerStarted
from tuneyard.spec.tracking import NO_MLFLOW_KEY
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.tracking import mlflow, trackers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, [port] = tmp_path_factory.mktemp("mlflow"), free_ports(1)
    variables = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/runs.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder),
    }
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    # The application that `mlflow server` runs, in one process and not five.
    command = [python_of("mlflow"), "-m", "flask", "--app", "mlflow.server:app", "run", "--port", port]
    program, url = Program(command, folder / "log", os.environ | variables), f"http://127.0.0.1:{port}"
    try:
        program.wait_until(lambda: services.answers(f"{url}/health"), "MLflow")
        with httpx.Client(base_url=f"{url}/api/2.0/mlflow", timeout=120, trust_env=False) as http:
            http.get("experiments/get", params={"experiment_id": 0}).raise_for_status()
            http.url = url
            yield http
    finally:
        program.kill()


@pytest.fixture
def tracked(tmp_path, tiny_model, monkeypatch):
    def create(url, experiment, key=NO_MLFLOW_KEY, **settings):
        monkeypatch.setenv("MLFLOW_KEY", key)
        tracking = {"mlflow": {"url": url, "experiment": experiment}}
        return Job.create(tmp_path / "job", tiny_model, CHATS, name="tutor", tracking=tracking, **settings)

    return create


def runs_of(server, experiment):
    found = server.get("experiments/get-by-name", params={"experiment_name": experiment}).json()["experiment"]
    return server.post("runs/search", json={"experiment_ids": [found["experiment_id"]]}).json()["runs"]


def history(server, run, key):
    points = server.get("metrics/get-history", params={"run_id": run["info"]["run_id"], "metric_key": key}).json()
    return [(point["step"], point["value"]) for point in points["metrics"]]


def pairs(items):
    return {item["key"]: item["value"] for item in items}


@contextmanager
def in_front_of(server, refuse=lambda: None):
    keys = []

    def respond(method, path, headers, body):
        keys.append(headers["Authorization"])
        if refusal := refuse():
            return refusal
        answer = server.request(method, server.url + path, content=body, headers={"Content-Type": "application/json"})
        return answer.status_code, {}, answer.content

    with serving(respond) as port:
        yield f"http://127.0.0.1:{port}", keys


def test_a_job_logs_to_one_run_across_a_resume(tracked, server, monkeypatch):
    # The server imports much at its first search.
    monkeypatch.setattr("tuneyard.training.tracking.trackers.FINISH_SECONDS", 120)
    settings = {"training": {"max_steps": 3, "save_steps": 2}, "evaluation": {"samples": 0}}
    job = tracked(server.url, "it's a / tutor", evaluation_rows=CHATS[:1], **settings)
    assert (job.run().failure, job.warnings()) == (None, [])
    losses = job.metric("loss")
    assert job.resume_from(2).run().failure is None

    [run] = runs_of(server, "it's a / tutor")
    assert history(server, run, "loss") == list(zip([1, 2, 3, 3], losses + job.metric("loss"), strict=True))
    assert (run["info"]["run_name"], run["info"]["status"], job.warnings()) == ("tutor", "FINISHED", [])
    assert pairs(run["data"]["params"])["training.max_steps"] == "3"
    assert pairs(run["data"]["tags"])["verdict"] == job.events(Evaluated)[-1].verdict
    assert "verdict/tuned_loss" in pairs(run["data"]["metrics"])
    assert job.events(TrackerStarted)[-1].url.endswith(f"/runs/{run['info']['run_id']}")


def test_an_outage_holds_up_no_step_and_loses_none_whatever_the_metrics_are_called(tracked, server, monkeypatch):
    monkeypatch.setattr(mlflow, "RETRY_SECONDS", 0.01)
    down, names = threading.Event(), ["reward/is it <json>?", "reward/../x", "reward/", "reward/é:."]
    with in_front_of(server, lambda: down.is_set() and (503, {}, b"Down")) as (url, keys):
        job = tracked(url, "outage", key="ada:hush")
        with pytest.raises(ArithmeticError), trackers.tracking(job.task, events := EventLog(job.folder.events)):  # noqa: PT012
            wait_for(lambda: job.folder.events.exists() and job.events(TrackerStarted), "the run")
            down.set()
            before = len(keys)
            for step in range(1, 301):
                events.emit(Step(step=step, metrics={"loss": step} | dict.fromkeys(names, 1)))
            wait_for(lambda: len(keys) > before + 2, "tries")
            down.clear()
            raise ArithmeticError

    [run] = runs_of(server, "outage")
    assert history(server, run, "loss") == [(step, step) for step in range(1, 301)]
    assert (len(run["data"]["metrics"]), run["info"]["status"], job.warnings()) == (5, "FAILED", [])
    assert set(keys) == {"Basic YWRhOmh1c2g="}


def test_a_server_that_was_down_at_the_start_gets_the_run_at_the_end(tracked, server):
    back = threading.Event()
    with in_front_of(server, lambda: not back.is_set() and (502, {}, b"")) as (url, _):
        job = tracked(url, "late")
        with trackers.tracking(job.task, events := EventLog(job.folder.events)):
            wait_for(lambda: job.folder.events.exists() and job.warnings(), "the warning")
            events.emit(Step(step=1, metrics={"loss": 2}))
            back.set()

    assert history(server, *runs_of(server, "late"), "loss") == [(1, 2)]


@pytest.mark.parametrize(
    ("policy", "words", "sent"),
    [(AddressPolicy(), "is a private address", set()), (None, "HTTP 401. … is wrong", {"Bearer a-token"})],
)
def test_a_refused_address_or_key_is_a_warning_without_the_key(tracked, policy, words, sent):
    with in_front_of(None, lambda: (401, {}, b'{"message": "a-token is wrong"}')) as (url, keys):
        job = tracked(url, "refused", key="a-token")
        task = job.task.model_copy(update={"policy": policy or job.task.policy})
        with trackers.tracking(task, EventLog(job.folder.events)):
            pass

    [warning] = job.warnings()
    assert (words in warning, set(keys)) == (True, sent)
