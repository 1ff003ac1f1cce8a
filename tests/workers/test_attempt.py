"""What a supervisor hands to the program, which here is a few lines that only say what they found."""

import hashlib
import json
import sys
from pathlib import Path

import pytest

from tests.support.http_server import serving
from tuneyard.spec.worker import Grant
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers import trainer_process
from tuneyard.workers.attempt import Launch
from tuneyard.workers.supervisor import Supervisor
from tuneyard.workers.trainer_process import TrainerProcess

PROGRAM = """
import json, os, pathlib, sys
root = pathlib.Path(sys.argv[1])
print("The keys are", os.environ.get("SWANLAB_API_KEY"), os.environ.get("HF_TOKEN"))
(root / "result").mkdir()
(root / "result/weights").write_text("done")
ended = {"type": "ended", "outcome": "succeeded", "step": 7}
(root / "events.jsonl").write_text(json.dumps({"number": 1, "body": ended}) + "\\n")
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
    folder = WorkFolder(tmp_path / "work")
    monkeypatch.setattr(trainer_process, "_command", lambda *_: [sys.executable, "-c", PROGRAM, str(folder.root)])

    def supervise(task, **fields):
        model = {"source": "folder", "name": "tiny", "revision": "a"}
        names = {"attempt_id": "attempt", "kind": task["kind"], "token": "attempt-token", "work_id": "work"}
        grant = Grant(
            **names, heartbeat_seconds=1, devices=[], model=model, model_is_restricted=False, task=task, **fields
        )
        server = Server()
        with serving(server) as port:
            url = f"http://127.0.0.1:{port}"
            launch = Launch(
                server_url=url, grant=grant, home=tmp_path, model_folder=Path("/models/tiny"), stop_seconds=60
            )
            supervisor = Supervisor(launch, TrainerProcess(folder, 0, {}))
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
