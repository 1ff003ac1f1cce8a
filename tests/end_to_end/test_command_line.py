"""The `tuneyard` command as a subprocess, and the Python client, against a running platform."""

import json
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager
from functools import partial

import httpx
import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.http_server import serving
from tests.support.platforms import TUNEYARD
from tests.support.processes import ROOT, Program, clean_environment, free_ports, wait_for
from tests.support.rest import chat_rows, jsonl, loss_of_model, loss_of_reply
from tuneyard.client import Client, UnsuccessfulError

pytestmark = pytest.mark.slow

NATIVE = """\
name: Tickets
model: tiny
datasets: [rows.jsonl]
training: {max_steps: 8, learning_rate: 3e-3, save_steps: 4}
evaluation: {fraction: 0.25, samples: 0, metrics: []}
"""
FLAT = """\
model_name_or_path: {model}
stage: sft
do_train: true
finetuning_type: lora
template: qwen
dataset: rows.jsonl
cutoff_len: 128
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 3e-3
lr_scheduler_type: cosine
warmup_ratio: 0.5
max_steps: 4
logging_dir: logs
output_dir: saves
ovewrite_output_dir: false
"""


class Shell:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.environment = clean_environment(XDG_CONFIG_HOME=folder, TUNEYARD_HOME=folder / "home", **environment)
        (folder / "rows.jsonl").write_bytes(jsonl(chat_rows(60)))

    def run(self, *arguments, code=0, typed=""):
        options = {"cwd": self.folder, "env": self.environment, "input": typed, "timeout": 400}
        done = subprocess.run([TUNEYARD, *arguments], capture_output=True, text=True, **options)
        assert done.returncode == code, done.stderr + done.stdout
        assert "Traceback" not in done.stderr
        return done

    def json(self, *arguments, code=0):
        return json.loads(self.run(*arguments, "--json", code=code).stdout)

    def interrupt(self, *arguments, once):
        """What it printed, after a Ctrl-C that comes once that text has appeared."""
        # A shell's background jobs ignore Ctrl-C, and so would the children of tests that run as one.
        hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        program = Program([TUNEYARD, *arguments], self.folder / "interrupted.log", self.environment, preexec_fn=hear)
        try:
            program.wait_until(lambda: once in program.log.read_text(), once)
            assert program.stop(signal.SIGINT) == 130, program.log.read_text()
        finally:
            program.kill()
        return program.log.read_text()


@pytest.fixture
def shell(embedded, tmp_path):
    shell = Shell(tmp_path)
    (tmp_path / "job.yaml").write_text(NATIVE)
    shell.run("login", embedded.url, typed=embedded.credentials["api_key"])
    yield shell
    for job in embedded.rest.all("jobs"):
        if job["ended_at"] is None:
            embedded.rest.call("POST", f"jobs/{job['id']}/cancel")


def test_from_a_yaml_file_to_a_merged_model(shell, embedded, tiny_model):
    planned = shell.json("train", "job.yaml", "--dry-run")
    assert (planned["preflight"]["evaluation_rows"], shell.json("jobs")) == (15, [])

    job = shell.json("train", "job.yaml", "tuning.rank=4")

    adapter = shell.folder / "outputs/job"
    base_loss, tuned_loss = loss_of_reply(tiny_model, adapter)
    assert (job["spec"]["tuning"]["rank"], job["evaluation"]["verdict"]) == (4, "better")
    assert tuned_loss < base_loss - 0.1
    assert [dataset["id"] for dataset in shell.json("datasets", "list")] == planned["spec"]["datasets"]
    assert shell.run("jobs", "list").stdout.split("\t")[:5] == [job["id"], "Tickets", "succeeded", "8/8", "better"]
    assert "Step 8: loss" in shell.run("jobs", "logs", job["id"], "--follow").stdout
    assert "tiny" in shell.run("models").stdout
    assert shell.json("chat", job["id"], "Ticket 3", "--max-tokens", "4")["reply"]
    assert "already holds weights" in shell.run("train", "job.yaml", code=1).stderr
    first = shell.json("jobs", "checkpoints", job["id"])[0]
    shell.run("jobs", "download", job["id"], "early", "--checkpoint", first["id"])
    assert {file.name for file in (shell.folder / "early").iterdir()} > {file["name"] for file in first["files"]}
    assert "already holds weights" in shell.run("jobs", "download", job["id"], "early", code=1).stderr

    (shell.folder / "server.yaml").write_text(f"sources: [{job['id']}]\noutput_dir: by-server\n")
    shell.run("export", "server.yaml")
    assert loss_of_model(shell.folder / "by-server") == pytest.approx(tuned_loss, abs=1e-4)
    sources = f"[{{path: outputs/job, weight: 0.25}}, {{id: {job['id']}, weight: 0.75}}]"
    (shell.folder / "here.yaml").write_text(f"model: tiny\nsources: {sources}\noutput_dir: here\n")
    shell.run("export", "here.yaml")
    assert loss_of_model(shell.folder / "here") == pytest.approx(tuned_loss, abs=1e-4)


def test_ctrl_c_detaches_and_exit_codes_follow_the_job(shell, embedded):
    long = ["train", "job.yaml", "training.max_steps=100000"]
    said = shell.interrupt(*long, once="Submitted")

    job = shell.json("jobs")[0]["id"]
    assert f"tuneyard jobs watch {job}" in said
    assert shell.json(*long, "--detach")["id"] == job
    assert f"tuneyard jobs cancel {job}" in shell.run("train", "job.yaml", code=1).stderr
    wait_for(lambda: shell.json("jobs", "show", job)["status"] != "validating", "the job to be queued")
    assert [shell.json("jobs", verb, job)["status"] for verb in ("pause", "resume")] == ["paused", "queued"]
    shell.run("jobs", "pause", job)
    wait_for(lambda: all(item["ended_at"] for item in embedded.rest.all(f"jobs/{job}/attempts")), "the job to rest")
    assert " on 3 machines of 1 × " in shell.run("jobs", "resume", job, "--machines", "3").stdout
    shell.run("jobs", "cancel", job)
    assert shell.json("jobs", "watch", job, code=3)["status"] == "cancelled"

    (shell.folder / "bad.jsonl").write_bytes(jsonl(chat_rows(3)) + b"{oops\n")
    assert "line 4: error" in shell.run("train", "job.yaml", "datasets=bad.jsonl", code=1).stderr
    assert "line 4: error" in shell.run("datasets", "upload", "bad.jsonl", code=1).stdout
    assert "is not known" in shell.run("login", embedded.url, typed="wrong", code=1).stderr
    completions = {"_TUNEYARD_COMPLETE": "complete_bash", "COMP_WORDS": "tuneyard jobs show job_", "COMP_CWORD": "3"}
    shell.environment |= completions
    assert job in shell.run().stdout.split()


def test_a_flat_file_takes_every_card_and_goes_on_from_its_folder(shell, tiny_model):
    (shell.folder / "flat.yaml").write_text(FLAT.format(model=tiny_model))

    first = shell.run("train", "flat.yaml", "--json")

    job = json.loads(first.stdout)
    training = job["spec"]["training"]
    assert (job["spec"]["resources"]["gpus"], training["batch_size"], training["warmup_steps"]) == (2, 8, 2)
    assert "template has no effect" in first.stderr
    assert len((shell.folder / "logs/metrics.jsonl").read_text().splitlines()) == 4
    assert shell.json("train", "flat.yaml")["id"] == job["id"]
    loss = loss_of_reply(tiny_model, shell.folder / "saves")[1]
    longer = shell.json("train", "flat.yaml", "max_steps=7", "resources.gpus=1")
    assert (longer["spec"]["start_from"], longer["total_steps"]) == (job["id"], 3)
    assert loss_of_reply(tiny_model, shell.folder / "saves")[1] < loss


def test_other_data_is_a_new_run_from_the_folders_weights(shell, tiny_model):
    (shell.folder / "flat.yaml").write_text(FLAT.format(model=tiny_model))
    command = ["train", "flat.yaml", "resources.gpus=1", "max_steps=2"]
    first = shell.json(*command)

    (shell.folder / "rows.jsonl").write_bytes(jsonl(chat_rows(50)))
    edited = shell.json(*command)
    fewer = shell.json(*command, "max_samples=40")
    longer = shell.json(*command, "max_samples=40", "max_steps=3")

    jobs = [first, edited, fewer, longer]
    assert [job["spec"]["start_from"] for job in jobs] == [None, first["id"], edited["id"], fewer["id"]]
    assert [(job["step"], job["spec"]["training"]["warmup_steps"]) for job in jobs] == [(2, 1), (2, 1), (2, 1), (1, 0)]


def test_a_warning_about_the_data_is_seen_once_at_each_door(shell, embedded, caplog):
    rows = [
        {"prompt": f"Ticket {number % 19}", "completion": "Done" if number else "{{agent}}"} for number in range(21)
    ]
    (shell.folder / "rows.jsonl").write_bytes(jsonl(rows) + b"{oops\n")
    command = ["train", "job.yaml", "datasets=[{path: rows.jsonl, skip_bad_rows: true}]", "training.max_steps=1"]

    planned = shell.run(*command, "--dry-run")
    trained = shell.run(*command, "--json")
    job = json.loads(trained.stdout)["id"]
    shown = [shell.run("jobs", verb, job).stderr for verb in ("show", "watch")]
    with Client(embedded.url, embedded.credentials["api_key"], progress=False) as client:
        dataset = client.upload(shell.folder / "rows.jsonl", skip_bad_rows=True)
        assert "{{agent}}" in caplog.text
        client.wait(client.submit(model="tiny", datasets=[dataset], training={"max_steps": 1}))

    for said in (planned.stdout + planned.stderr, trained.stderr, *shown, caplog.text):
        assert [said.count(words) for words in ("{{agent}}", "A duplicate of", "1 bad row is skipped")] == [1, 1, 1], (
            said
        )


LONG = ["train", "flat.yaml", "max_steps=200"]


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, tiny_model):
    """A folder where a job was begun with no server and stopped by Ctrl-C, with the jobs that were then listed."""
    shell = Shell(tmp_path_factory.mktemp("interrupted"), TUNEYARD_PORT=free_ports(1)[0], TUNEYARD_DEVICES="cpu")
    (shell.folder / "flat.yaml").write_text(FLAT.format(model=tiny_model))
    shell.interrupt(*LONG, once="Step ")
    listed = json.loads(shell.run("jobs", "--json", "list").stdout)
    shutil.copytree(shell.folder, saved := tmp_path_factory.mktemp("saved") / "copy", symlinks=True)
    return shell, saved, listed


@pytest.fixture
def after_ctrl_c(interrupted):
    shell, saved, listed = interrupted
    shutil.rmtree(shell.folder)
    shutil.copytree(saved, shell.folder, symlinks=True)
    return shell, listed


def test_with_no_server_one_is_started_and_ctrl_c_loses_nothing(after_ctrl_c):
    shell, listed = after_ctrl_c
    said = (shell.folder / "interrupted.log").read_text()
    assert "Run the same command again" in said
    assert [job["status"] for job in listed] == ["paused"]

    job = shell.json(*LONG)

    steps = [json.loads(line)["step"] for line in (shell.folder / "logs/metrics.jsonl").read_text().splitlines()]
    assert (job["status"], job["spec"]["start_from"], steps) == ("succeeded", None, list(range(1, 201)))
    assert job["id"] in said
    assert (shell.folder / "saves/adapter_model.safetensors").exists()


def test_with_no_server_later_commands_finish_the_job_and_find_its_model(after_ctrl_c):
    shell, [paused] = after_ctrl_c

    job = shell.json("jobs", "resume", paused["id"])

    assert (paused["status"], job["status"], job["step"]) == ("paused", "succeeded", 200)
    assert shell.json("chat", job["id"], "Ticket 3", "--max-tokens", "4")["reply"]


@contextmanager
def losing_first_answers(url):
    """A proxy that passes each write on, and hangs up on the first of each kind. Yields its URL and the counts."""
    seen = Counter()

    def respond(method, path, headers, body):
        answer = httpx.request(method, url + path, headers=dict(headers), content=body, trust_env=False, timeout=300)
        seen[method, path] += 1
        if (method != "GET" or "/stream" in path) and seen[method, path] == 1:
            return None
        return answer.status_code, {"content-type": answer.headers.get("content-type", "")}, answer.content

    with serving(respond) as port:
        yield f"http://127.0.0.1:{port}", seen


def test_the_client_starts_one_job_and_misses_no_event_when_answers_are_lost(embedded):
    before = len(embedded.rest.all("jobs"))
    with losing_first_answers(embedded.url) as (url, seen), Client(url, embedded.credentials["api_key"]) as client:
        rows = chat_rows(17)
        dataset = client.upload(rows)
        shorter = client.upload(rows, options={"max_rows": 5})
        assert (client.upload(rows).id, dataset.valid, shorter.valid) == (dataset.id, 17, 5)
        assert len(embedded.rest.all(f"datasets?sha256={dataset.sha256}")) == 2

        job = client.submit(model="tiny", datasets=[dataset], training={"max_steps": 3, "learning_rate": 1})
        events = list(client.events(job))

        assert seen["POST", "/api/v1/uploads"] == seen["POST", "/api/v1/jobs"] == 2
        assert len(list(client.jobs())) == before + 1
        assert [event.number for event in events] == [
            item["number"] for item in embedded.rest.all(f"jobs/{job.id}/events")
        ]
        cancelled = client.cancel(client.submit(model="tiny", datasets=[shorter], training={"max_steps": 10**6}))
        with pytest.raises(UnsuccessfulError, match="was cancelled"):
            client.wait(cancelled)


def test_the_example_notebook_runs(embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEYARD_URL", embedded.url)
    monkeypatch.setenv("TUNEYARD_API_KEY", embedded.credentials["api_key"])
    notebook = nbformat.reads((ROOT / "examples/maths.ipynb").read_text().replace("SmolLM2-135M-Instruct", "tiny"), 4)

    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "</progress> Succeeded at step 30 of 30" in outputs
    job = embedded.rest.all("jobs")[0]
    assert f"Verdict: {job['evaluation']['verdict']}. Right answers: " in outputs
    assert (job["evaluation"]["task"]["kind"], job["evaluation"]["interval"][1] < 0) == ("math", True)
    shell = Shell(tmp_path, TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])
    listed = shell.run("jobs", "predictions", job["id"]).stdout.splitlines()
    assert [line.split("\t")[2][:9] for line in listed] == ["Problem: "] * 20
    broken = shell.run("jobs", "predictions", job["id"], "--show", "broken")
    assert "once it has a verdict" not in broken.stdout + broken.stderr
    assert (job["evaluation"]["rows"], job["spec"]["training"]["scheduler"]) == (20, "cosine")
    assert (tmp_path / "pear-adapter/adapter_model.safetensors").exists()
