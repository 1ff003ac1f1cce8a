"""`tuneyard up` when things are stopped, killed or wrong."""

import io
import json
import re
import signal
import stat
import subprocess
import zipfile
from contextlib import suppress

import pandas
import psutil
import pytest

from tests.end_to_end.test_command_line import Shell
from tests.support import hub as hub_names
from tests.support.platforms import TUNEYARD, signed_in
from tests.support.processes import clean_environment, is_alive, wait_for
from tests.support.rest import chat_rows, jsonl, loss_of_model, loss_of_reply, reply_batch
from tuneyard.client import Client
from tuneyard.spec.load_commands import ADAPTER_CONFIG, MODEL_CONFIG, commands_for

pytestmark = pytest.mark.slow

STEPS = 300
LONG = {"training": {"max_steps": STEPS, "save_steps": 20, "learning_rate": 1e-3}}


@pytest.fixture(scope="module")
def dataset(embedded):
    return embedded.rest.upload(chat_rows())


def steps_in(rest, job_id):
    return [entry["step"] for entry in rest.all(f"jobs/{job_id}/metrics")]


def wait_for_more_steps(rest, job_id, count=1):
    """Of a new attempt, past where the job has been."""
    reached = rest.call("GET", f"jobs/{job_id}")["step"]
    rest.wait(job_id, lambda job: job["status"] == "running" and job["step"] >= reached + count)


def free_slots(rest):
    return next(offer["free"] for offer in rest.all("regions")[0]["gpus"] if offer["gpu_type"] == "CPU")


def test_the_credentials_are_private(embedded):
    assert stat.S_IMODE((embedded.home / "credentials.json").stat().st_mode) == 0o600
    assert embedded.credentials["url"] == embedded.url


def test_a_second_start_in_the_same_home_is_refused(embedded):
    second = subprocess.run([*map(str, embedded.command)], capture_output=True, text=True, env=clean_environment())

    assert second.returncode == 1
    assert "already running" in second.stderr


SUMS = [{"question": f"What is {number} + 1?", "answer": f"Add one.\n#### {number + 1}"} for number in range(12)]


def test_a_built_in_dataset_trains_by_its_name(embedded, hub):
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: train, path: main/train-*}\n---\n"
    hub.datasets["openai/gsm8k"] = {"README.md": card.encode(), "main/train-0.parquet": as_table(SUMS, "parquet")}
    grpo = {"method": "grpo", "grpo": {"max_completion_tokens": 2, "group_size": 2}, "training": {"max_steps": 1}}

    job = embedded.rest.call("POST", "jobs", json={"model": "tiny", "datasets": [{"hub": "gsm8k"}], **grpo})

    embedded.rest.succeeded(job["id"])
    assert "with 12 rows" in embedded.rest.log(job["id"])


def as_table(rows, ending):
    table, file = pandas.DataFrame(rows), io.BytesIO()
    if ending == "jsonl":
        return jsonl(rows)
    {"parquet": table.to_parquet, "csv": table.to_csv, "xlsx": table.to_excel}[ending](file, index=False)
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "ending"), [("hub", "jsonl"), ("hub", "csv"), ("upload", "parquet"), ("upload", "xlsx")]
)
def test_the_servers_processes_read_each_kind_of_file_without_torch(embedded, hub, source, ending):
    name, content = f"train.{ending}", as_table(SUMS, ending)
    hub.datasets[f"acme/{ending}"] = {name: content}
    request = {"json": {"hub": f"acme/{ending}"}} if source == "hub" else {"files": {"file": (name, content)}}

    dataset = embedded.rest.settled(embedded.rest.call("POST", "datasets", **request))

    assert (dataset["status"], dataset["problems"]) == ("ready", [])
    tokens = embedded.rest.call("GET", f"datasets/{dataset['id']}/tokens", params={"model": "tiny"})
    assert "What is 0 + 1?" in "".join(token["text"] for token in tokens["sequences"][0])
    servers = []
    for process in embedded.program.running("server"):
        # A forked child has its parent's command, and may end at any moment.
        with suppress(psutil.NoSuchProcess):
            servers.append([part.path for part in process.memory_maps()])
    assert len(servers) >= 3
    assert not [path for paths in servers for path in paths if "libtorch" in path]


def test_a_job_that_is_paused_killed_and_interrupted_ends_with_the_weights_of_its_twin(embedded, dataset):
    rest = embedded.rest
    twin = rest.submit(dataset, **LONG)
    rest.succeeded(twin)
    job_id = rest.submit(dataset, **LONG)

    wait_for_more_steps(rest, job_id)
    assert rest.call("POST", f"jobs/{job_id}/pause")["status"] == "paused"
    wait_for(lambda: "Stopped on" in rest.log(job_id), "the pause")
    assert rest.all(f"jobs/{job_id}/checkpoints")[-1]["step"] == steps_in(rest, job_id)[-1]
    assert free_slots(rest) == 2

    rest.call("POST", f"jobs/{job_id}/resume")
    wait_for_more_steps(rest, job_id)
    embedded.program.descendant("tuneyard.training").kill()
    wait_for(lambda: "The trainer was killed" in rest.log(job_id), "the kill to be noticed")

    wait_for_more_steps(rest, job_id)
    processes = embedded.program.descendants()
    assert embedded.program.stop(signal.SIGINT) == 0
    assert not [process for process in processes if is_alive(process)]

    key = embedded.credentials["api_key"]
    rest = embedded.start().rest
    assert embedded.credentials["api_key"] == key
    rest.succeeded(job_id)
    assert rest.log(job_id).count("Stopped on") == 2
    assert steps_in(rest, job_id) == list(range(1, STEPS + 1))
    assert rest.weights_sha256(job_id) == rest.weights_sha256(twin)


def test_a_trainer_dies_with_its_supervisor_and_cancel_ends_the_next_one(embedded, dataset):
    rest = embedded.rest
    job_id = rest.submit(dataset, training={"max_steps": 1_000_000})
    rest.wait(job_id, lambda job: job["phase"] == "loading")
    trainer = embedded.program.descendant("tuneyard.training")

    embedded.program.descendant("tuneyard.workers.supervisor").kill()
    wait_for(lambda: not is_alive(trainer), "the trainer to die")
    wait_for_more_steps(rest, job_id)
    trainer = embedded.program.descendant("tuneyard.training")
    assert rest.call("POST", f"jobs/{job_id}/cancel")["status"] == "cancelled"

    wait_for(lambda: not is_alive(trainer) and free_slots(rest) == 2, "the slot to come free")
    wait_for(lambda: not list(embedded.home.glob("worker/attempts/*/task.json")), "the work folder to go")
    assert rest.call("GET", f"jobs/{job_id}")["status"] == "cancelled"


def test_an_evaluation_whose_trainer_is_killed_goes_on_from_its_saved_replies(embedded, tmp_path):
    shell = Shell(tmp_path, TUNEYARD_URL=embedded.url, TUNEYARD_API_KEY=embedded.credentials["api_key"])
    (tmp_path / "rows.jsonl").write_bytes(jsonl(chat_rows(768)))
    # Long replies, so that most of the work is still to do when the first chunk has been stored.
    options = "--dataset", "rows.jsonl", "--metric", "contains", "--max-tokens", "128", "--detach"
    work_id = shell.json("eval", "tiny", *options)["id"]

    def events(kind):
        return [event for event in embedded.rest.all(f"evaluations/{work_id}/events") if event["type"] == kind]

    wait_for(lambda: events("checkpoint"), "the first chunk", 400)
    embedded.program.descendant("tuneyard.training").kill()
    with Client(embedded.url, embedded.credentials["api_key"], progress=False) as client:
        ended = client.wait_for_evaluation(work_id, timeout_seconds=400)
        assert [row.line for row in client.evaluation_rows(ended)] == list(range(1, 769))

    log = " ".join(event["message"] for event in events("log"))
    assert re.search(r"The evaluation will continue from reply (\d+)\..* Going on from \1 saved replies", log), log
    assert ended.summary in shell.run("evaluations", "show", work_id).stdout
    wait_for(lambda: not list(embedded.home.glob(f"**/generations/{work_id}/**/*.json*")), "its files to go")


def test_a_gguf_export_is_scored_on_the_jobs_own_held_out_rows(llama_cpp, embedded, dataset):
    rest, metrics = embedded.rest, [{"type": "contains", "input": "{{ reply.text }}", "reference": "bill"}]
    training = {"max_steps": 12, "learning_rate": 1e-2}
    job = rest.succeeded(rest.submit(dataset, training=training, evaluation={"fraction": 0.25, "metrics": metrics}))

    export = rest.exported(sources=[{"id": job["id"]}], format="gguf")

    assert [file["name"] for file in export["files"]] == ["Modelfile", "README.md", "model-q8_0.gguf"]
    task, score = job["evaluation"]["task"], export["score"]
    assert (score["rows"], score["before"], score["after"]) == (task["rows"], task["tuned"], task["tuned"]) == (6, 1, 1)


def test_a_job_goes_on_from_a_fully_tuned_one_and_its_merged_export_loads(embedded, dataset, tiny_model, tmp_path):
    rest = embedded.rest
    first = rest.submit(
        dataset, tuning={"type": "full"}, training={"max_steps": 4, "learning_rate": 1e-3, "save_steps": 2}
    )
    rest.succeeded(first)
    second = rest.submit(dataset, start_from=first, training={"max_steps": 8, "learning_rate": 3e-3, "save_steps": 4})
    rest.succeeded(second)

    export = rest.exported(sources=[{"id": second}])

    merged = rest.download(export["id"], tmp_path / "merged", "exports")
    started, tuned = loss_of_reply(rest.download(first, tmp_path / "full"), rest.download(second, tmp_path / "adapter"))
    assert loss_of_model(merged) == pytest.approx(tuned, abs=1e-4)
    assert tuned < started < loss_of_model(tiny_model)
    # A new adapter changes nothing, so the second job's first loss shows which weights it was given.
    first_losses = [rest.all(f"jobs/{job_id}/metrics")[0]["loss"] for job_id in (first, second)]
    assert first_losses[1] == pytest.approx(started, abs=(first_losses[0] - started) / 4)
    assert rest.call("GET", f"jobs/{second}")["data"][0]["rows_sha256"] in (merged / "README.md").read_text()
    assert export["difference"] < 1e-3

    # Each kind of download holds all that its commands need.
    for job_id, config in ((first, MODEL_CONFIG), (second, ADAPTER_CONFIG)):
        for checkpoint in (None, rest.all(f"jobs/{job_id}/checkpoints")[0]["id"]):
            query = f"?checkpoint={checkpoint}" if checkpoint else ""
            archive = zipfile.ZipFile(io.BytesIO(rest.http.get(f"jobs/{job_id}/download{query}").content))
            archive.extractall(target := tmp_path / (checkpoint or job_id))
            (folder,), loaded = target.iterdir(), {}
            exec(
                commands_for(
                    config, (folder / config).read_bytes(), str(folder), has_tuned_base=job_id == second
                ).python,
                loaded,
            )
            loss = loaded["model"](**reply_batch(folder)).loss.item()
            assert loss < loss_of_model(tiny_model)
            assert checkpoint or loss == pytest.approx(tuned if job_id == second else started, abs=1e-4)


def test_a_gated_model_is_fetched_without_a_device_and_trained_on_two_ranks(embedded, dataset, hub, tmp_path):
    rest = embedded.rest
    with signed_in(embedded.url, "admin", embedded.credentials["password"]) as browser:
        browser.post("/account/secrets/hub", data={"value": hub_names.TOKEN})
    wandb_key = "0123456789" * 4
    job_id = rest.submit(
        dataset,
        model=hub_names.GATED,
        resources={"gpus": "all"},
        training={"max_steps": 3},
        tracking={"wandb": {"api_key": wandb_key}},
    )

    job = rest.succeeded(job_id)

    history = rest.all(f"jobs/{job_id}/events")
    order = [event.get("phase") or event.get("status") for event in history]
    assert order.index("downloading_model") < order.index("running")
    assert "tracker" in [event["type"] for event in history]
    assert job["spec"]["resources"]["gpus"] == 2
    assert "2 × CPU" in rest.log(job_id)
    assert not {"modeling_custom.py", "pytorch_model.bin"} & set(hub.downloads)
    config = json.loads((rest.download(job_id, tmp_path) / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (hub_names.GATED, hub_names.REVISION)
    stored = [path.read_bytes() for path in embedded.home.rglob("*") if path.is_file()]
    assert not [secret for secret in (wandb_key, hub_names.TOKEN) if any(secret.encode() in data for data in stored)]


def test_nothing_outlives_a_killed_parent(embedded):
    processes = embedded.program.descendants()

    embedded.program.process.kill()

    wait_for(lambda: not any(is_alive(process) for process in processes), "the children to stop")
    assert embedded.start().rest.all("storages")


def test_the_demo_teaches_a_real_model(tmp_path):
    # Idle threads sleep and do not spin, since other tests share the cores.
    environment = clean_environment(OMP_WAIT_POLICY="passive")
    del environment["OMP_NUM_THREADS"]

    demo = subprocess.run(
        [TUNEYARD, "demo", "--home", tmp_path],
        capture_output=True,
        text=True,
        env=environment,
        stdin=subprocess.DEVNULL,
    )

    assert demo.returncode == 0, demo.stderr
    replies = {
        when: [line.partition(":")[2].strip() for line in demo.stdout.splitlines() if line.strip().startswith(when)]
        for when in ("Before:", "After:")
    }
    assert [list(json.loads(reply)) for reply in replies["After:"]] == [["team"]] * 3
    assert not [reply for reply in replies["Before:"] if reply.startswith('{"team"')]
