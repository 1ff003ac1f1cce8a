"""What a supervisor hands to the program, which here is a few lines that only say what they found."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.http_server import serving
from tests.support.processes import is_alive, wait_for
from tuneyard.spec.worker import Assignment
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.launchers import local
from tuneyard.workers.launchers.local import TrainerProcess
from tuneyard.workers.machine import disk, killing
from tuneyard.workers.supervisor import stalls
from tuneyard.workers.supervisor.__main__ import Supervisor
from tuneyard.workers.supervisor.attempt import Launch
from tuneyard.workers.supervisor.uploader import Uploader

PROGRAM = """
import json, os, pathlib, sys
root = pathlib.Path(sys.argv[1])
print("The keys are", os.environ.get("SWANLAB_API_KEY"), os.environ.get("HF_TOKEN"))
(root / "result").mkdir()
(root / "result/weights").write_text("done")
ended = {"type": "ended", "outcome": "succeeded", "step": 7}
(root / "events.jsonl").write_text(json.dumps({"number": 1, "body": ended}) + "\\n")
"""
SAVING = """
import json, pathlib, sys
root = pathlib.Path(sys.argv[1])
(root / "checkpoints/checkpoint-4").mkdir(parents=True)
(root / "checkpoints/checkpoint-4/weights").write_text("bytes")
bodies = [{"type": "checkpoint_saved", "step": 4}, {"type": "ended", "outcome": "stopped"}]
(root / "events.jsonl").write_text("".join(json.dumps({"number": 1, "body": body}) + "\\n" for body in bodies))
"""
FAILING = """
import json, pathlib, sys
root = pathlib.Path(sys.argv[1])
bodies = []
if not (root / "checkpoints/checkpoint-4").exists():
    (root / "checkpoints/checkpoint-4").mkdir(parents=True)
    (root / "checkpoints/checkpoint-4/weights").write_text("bytes")
    bodies.append({"type": "checkpoint_saved", "step": 4})
(root / "FOLDER").mkdir()
(root / "FOLDER/weights").write_text("done")
failure = {"code": "out_of_memory", "message": "No memory.", "traceback": "in measure", "retry": RETRY}
bodies.append({"type": "ended", "outcome": "failed", "failure": failure})
(root / "events.jsonl").write_text("".join(json.dumps({"number": 1, "body": body}) + "\\n" for body in bodies))
"""
STALLING = """
import ctypes, os, pathlib, signal, sys, threading, time
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.runtime.heartbeat import writing_heartbeats

def keep_the_interpreter():
    ctypes.PyDLL(None).sleep(600)

def hang():
    HANG

with writing_heartbeats(WorkFolder(pathlib.Path(sys.argv[1])), 0.25) as heartbeat:
    heartbeat.begin_step(1)
    heartbeat.end_step()
    heartbeat.begin_step(2)
    hang()
"""
FREEZING_EXPORT = """
import os, pathlib, signal, sys, time, types
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training.runtime import process, program

def export(task, folder, *_):
    while not folder.heartbeat(0).exists():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGSTOP)

sys.modules["tuneyard.training.exports.task"] = types.SimpleNamespace(export=export)
folder = WorkFolder(pathlib.Path(sys.argv[1]))
program.run(folder, process.StopSwitch(folder))
"""
SPEC = {"model": "tiny", "datasets": ["rows"]}
TRAINING = {"kind": "train", "job_id": "job", "spec": SPEC, "model_path": "", "train_files": []}


class Server:
    """Also the store, in which a file's content is its ticket."""

    def __init__(self):
        self.lines, self.manifests, self.finish = [], [], None

    def __call__(self, method, path, headers, body):
        if method != "POST":
            return 200, {"ETag": "etag"}, path.removeprefix("/").encode()
        sent = json.loads(body)
        self.lines += [event["body"]["message"] for event in sent.get("events", []) if "message" in event["body"]]
        self.manifests += [sent["manifest"]] if "manifest" in sent else []
        self.finish = sent if "outcome" in sent else self.finish
        answer = {"upload_id": "upload", "part_size": 100, "url": f"/{sent.get('ticket')}"}
        return 200, {"Content-Type": "application/json"}, json.dumps(answer).encode()


def stored(name, *, damaged=False):
    ticket = "noise" if damaged else "bytes"
    return {"name": name, "size": 5, "sha256": hashlib.sha256(b"bytes").hexdigest(), "ticket": ticket}


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    folders = (WorkFolder(tmp_path / f"work-{number}") for number in itertools.count())

    def supervise(task, program=PROGRAM, work_id="work", before=lambda supervisor: None, **fields):
        folder = next(folders)
        monkeypatch.setattr(
            local, "command_on_ranks", lambda *_, among: [sys.executable, "-c", program, str(folder.root)]
        )
        model = {"source": "folder", "name": "tiny", "revision": "a"}
        names = {"attempt_id": "attempt", "kind": task["kind"], "token": "attempt-token", "work_id": work_id}
        assignment = Assignment(
            **names, heartbeat_seconds=1, devices=[], model=model, model_is_restricted=False, task=task, **fields
        )
        server = Server()
        with serving(server) as port:
            url = f"http://127.0.0.1:{port}"
            launch = Launch(
                server_url=url,
                assignment=assignment,
                home=tmp_path,
                model_folders={assignment.model.key: Path("/models/tiny")},
                stop_seconds=60,
            )
            supervisor = Supervisor(launch, TrainerProcess(folder, 0, {}))
            before(supervisor)
            supervisor.supervise()
            supervisor._reporter.stale.set()
        return server, folder

    return supervise


@pytest.mark.parametrize(
    ("best_step", "best_files", "given"),
    [(2, [stored("weights")], 2), (2, [stored("weights", damaged=True)], None), (2, [], None), (6, [], 6)],
)
def test_a_resume_gets_the_best_checkpoint_that_the_one_it_starts_from_knew_of(supervise, best_step, best_files, given):
    newest = {"step": 8, "files": [stored("weights", damaged=True)], "best_step": 8}
    older = {"step": 6, "files": [stored("weights")], "best_step": best_step, "best_files": best_files}

    server, folder = supervise(TRAINING, checkpoints=[newest, older])

    task = json.loads(folder.task.read_text())
    assert (task["resume_step"], task["best_step"], task["model_path"]) == (6, given, "/models/tiny")
    assert set(folder.checkpoints.iterdir()) == {folder.checkpoint(6), folder.checkpoint(given or 6)}
    assert [(manifest["kind"], manifest["step"]) for manifest in server.manifests] == [("result", 7)]


def test_secrets_reach_the_program_and_neither_the_log_nor_the_disk(supervise):
    server, folder = supervise(TRAINING, secrets={"SWANLAB_API_KEY": "swan-secret", "HF_TOKEN": "hub-secret"})

    assert server.lines == ["The keys are [hidden] [hidden]"]
    assert not [path for path in folder.root.rglob("*") if path.is_file() and "-secret" in path.read_text()]


def test_an_export_with_a_damaged_source_fails_for_good_and_names_the_file(supervise):
    task = {"kind": "export", "spec": {"sources": [{"id": "job"}]}, "inputs": [], "model_path": ""}

    server, _ = supervise(task, files=[stored("sources/0/weights", damaged=True)])

    failure = server.finish["failure"]
    assert (failure["code"], failure["retry"], server.manifests) == ("stored_file_damaged", False, [])
    assert "sources/0/weights" in failure["message"]


def test_a_resume_on_the_same_worker_takes_its_files_from_the_disk(supervise):
    supervise(TRAINING, program=SAVING)
    only_here = [{"step": 4, "files": [stored("weights", damaged=True)]}]

    server, folder = supervise(TRAINING, checkpoints=only_here)

    assert json.loads(folder.task.read_text())["resume_step"] == 4
    assert "Took the checkpoint of step 4 from this worker's own disk." in server.lines
    _, folder = supervise(TRAINING, checkpoints=only_here, work_id="another")
    assert json.loads(folder.task.read_text())["resume_step"] is None


def test_what_a_job_resumed_from_leaves_the_disk_at_its_next_checkpoint(supervise, tmp_path):
    _, folder = supervise(TRAINING, program=SAVING, checkpoints=[{"step": 2, "files": [stored("weights")]}])

    assert list(folder.checkpoints.iterdir()) == []
    assert [path.name for path in tmp_path.glob("checkpoints/work/*")] == ["4"]


@pytest.mark.parametrize("checkpoints", [[], [{"step": 4, "files": [stored("weights")]}]], ids=["fresh", "resumed"])
def test_a_lasting_failure_in_the_verdict_does_not_cost_the_result(supervise, checkpoints):
    program = FAILING.replace("FOLDER", "result").replace("RETRY", "False")

    server, _ = supervise(TRAINING, program=program, checkpoints=checkpoints)

    assert (server.finish["outcome"], server.finish["failure"]) == ("succeeded", None)
    assert (server.manifests[-1]["kind"], server.manifests[-1]["step"]) == ("result", 4)
    warning = "The result is saved, but could not be compared with the base model. No memory."
    assert server.lines[-2:] == [warning, "in measure"]


@pytest.mark.parametrize(("folder", "retry"), [(".result.partial", "False"), ("result", "True")])
def test_a_failure_stands_if_the_result_is_not_whole_or_another_attempt_may_give_the_verdict(supervise, folder, retry):
    server, _ = supervise(TRAINING, program=FAILING.replace("FOLDER", folder).replace("RETRY", retry))

    assert server.finish["failure"]["code"] == "out_of_memory"
    assert [manifest["kind"] for manifest in server.manifests] == ["checkpoint"]


def test_an_attempt_that_the_disk_cannot_hold_fails_before_it_starts(supervise):
    server, folder = supervise(TRAINING, checkpoints=[{"step": 2, "files": [stored("weights") | {"size": 2**50}]}])

    failure = server.finish["failure"]
    assert (failure["code"], failure["retry"], folder.root.exists()) == ("disk_full", True, False)
    assert "needs 3,072 TiB of disk" in failure["message"]


def test_a_trainer_that_dies_without_a_word_on_a_full_disk_is_said_to(supervise, monkeypatch):
    monkeypatch.setattr(disk, "free_bytes", lambda folder: 0 if folder.exists() else 2**40)

    server, _ = supervise(TRAINING, program="raise SystemExit('The last event could not be written')")

    assert server.finish["failure"]["code"] == "disk_full"
    assert "could not be written" in server.finish["failure"]["traceback"]


@pytest.mark.parametrize(
    ("hang", "shown"),
    [
        ("threading.Event().wait()", "in hang"),
        ("time.sleep(0.3); os.kill(os.getpid(), signal.SIGSTOP)", "in hang"),
        ("time.sleep(0.3); keep_the_interpreter()", "in keep_the_interpreter"),
    ],
)
def test_a_stalled_trainer_is_killed_and_its_stack_is_logged(supervise, hang, shown):
    server, _ = supervise(TRAINING | {"stall_seconds": 0.5}, program=STALLING.replace("HANG", hang))

    failure = server.finish["failure"]
    assert (failure["code"], failure["retry"]) == ("stalled", True)
    assert [line for line in server.lines if line.endswith(shown)]


def test_a_frozen_export_is_killed_and_tried_again(supervise):
    task = {"kind": "export", "spec": {"sources": [{"id": "job"}]}, "inputs": [], "model_path": "", "stall_seconds": 1}
    task["spec"]["format"] = "adapter"

    server, _ = supervise(task, program=FREEZING_EXPORT)

    failure = server.finish["failure"]
    assert (failure["code"], failure["retry"]) == ("stalled", True)
    assert failure["message"].startswith("The export stalled: it was frozen")


def test_a_cluster_queue_is_no_stall(tmp_path, monkeypatch):
    trainer, looks, found = TrainerProcess(WorkFolder(tmp_path), 0, {}), [], []
    monkeypatch.setattr(stalls, "_LEAST_START_SECONDS", 0)
    trainer.waiting_reason = "Waiting for resources."
    restart = stalls.StallWatch.restart
    monkeypatch.setattr(stalls.StallWatch, "restart", lambda watch: looks.append(restart(watch)))

    with stalls.watching_for_stalls(trainer, 0.01, found.append):
        wait_for(lambda: len(looks) > 100 or found, "many times the limit")
        assert not found
        trainer.waiting_reason = None
        wait_for(lambda: found, "the stall")


def test_a_stop_whose_checkpoint_was_not_stored_is_a_failure(supervise, monkeypatch):
    monkeypatch.setattr(Uploader, "upload", lambda *_: 1 / 0)

    server, _ = supervise(TRAINING, program=SAVING)

    assert (server.finish["failure"]["code"], server.finish["failure"]["retry"]) == ("checkpoint_not_stored", True)


@pytest.mark.parametrize("gains", [True, False])
def test_a_hand_backs_deadline_cuts_off_only_an_upload_that_does_not_gain(supervise, monkeypatch, gains):
    upload = Uploader.upload

    def pass_the_deadline_while_uploading(supervisor):
        def upload_late(uploader, *arguments):
            wait_for(lambda: supervisor._reporter.devices_released, "the trainer to exit")
            uploader._transfers.retry_upload(lambda: None) if gains else None
            supervisor._deadline = time.monotonic()
            time.sleep(0.4)
            return upload(uploader, *arguments) if gains else supervisor._reporter.stale.wait()

        monkeypatch.setattr(Uploader, "upload", upload_late)

    server, _ = supervise(TRAINING, program=SAVING, before=pass_the_deadline_while_uploading)

    assert (server.finish["reason"], len(server.manifests)) == ("worker_stopped", gains)
    assert any("seconds ran out" in line for line in server.lines) != gains


def test_a_stalled_trainer_that_cannot_be_killed_is_abandoned(supervise, monkeypatch):
    spared, kill = [], psutil.Process.kill
    monkeypatch.setattr(killing, "EXIT_SECONDS", 0.1)
    monkeypatch.setattr(stalls, "_LEAST_START_SECONDS", 0)
    monkeypatch.setattr(psutil.Process, "kill", lambda process: spared.append(process))
    monkeypatch.setattr(os, "killpg", lambda *_: None)
    try:
        server, _ = supervise(TRAINING | {"stall_seconds": 0.05}, program="import time; time.sleep(600)")

        assert (server.finish["failure"]["code"], is_alive(spared[0])) == ("stalled", True)
    finally:
        for process in spared:
            kill(process)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a death signal")
def test_a_frozen_launcher_of_ranks_dies_with_its_supervisor(tmp_path):
    (tmp_path / "launcher.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)")
    tether = local.command_on_ranks(2, "tuneyard.training")[:3]
    code = f"import subprocess; subprocess.run({[*tether, 'launcher']}, start_new_session=True)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as supervisor:
        [launcher] = wait_for(psutil.Process(supervisor.pid).children, "the launcher")
        wait_for(lambda: launcher.status() == psutil.STATUS_STOPPED, "it to freeze")

        supervisor.kill()

        wait_for(lambda: not is_alive(launcher), "it to die", 30)
