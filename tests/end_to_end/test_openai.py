"""The `openai` SDK against `tuneyard up`, from upload to chat. Every answer is checked with the SDK's own types."""

import csv
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types import FileObject, Upload
from openai.types.chat import ChatCompletion
from openai.types.fine_tuning import FineTuningJob, FineTuningJobEvent
from openai.types.fine_tuning.jobs import FineTuningJobCheckpoint

from tests.support.fine_tuning import method, preference_rows, prompt_rows, send_file
from tests.support.processes import wait_for
from tests.support.rest import ENDED, chat_rows, jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

PAGE = Path(__file__).parents[2] / "docs/openai.md"
TICKET = chat_rows()[3]["messages"][:1]


@pytest.fixture(scope="module")
def client(embedded):
    """Its tries outlast the loading of a model on a busy machine."""
    http = openai.DefaultHttpxClient(trust_env=False)
    key = embedded.credentials["api_key"]
    with openai.OpenAI(base_url=f"{embedded.url}/v1", api_key=key, max_retries=5, http_client=http) as client:
        yield client


def checked(kind, answer):
    return kind.model_validate(answer.to_dict())


def succeeded(client, job):
    def read():
        current = checked(FineTuningJob, client.fine_tuning.jobs.retrieve(job.id))
        return current if current.status in ENDED else None

    job = wait_for(read, f"job {job.id}", 400)
    assert job.status == "succeeded", job.error
    return job


def first_token(client, model):
    """The log-probabilities of the likeliest ones, which tell models apart."""
    options = {"max_completion_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    reply = checked(ChatCompletion, client.chat.completions.create(model=model, messages=TICKET, **options))
    return tuple(token.logprob for token in reply.choices[0].logprobs.content[0].top_logprobs)


def history(client, job):
    """The result file's rows, once they agree with the events and each checkpoint has answered as its own model."""
    file = checked(FileObject, client.files.retrieve(job.result_files[0]))
    content = client.files.content(file.id)
    assert len(content.content) == file.bytes
    rows = list(csv.DictReader(content.text.splitlines()))
    events = [checked(FineTuningJobEvent, event) for event in client.fine_tuning.jobs.list_events(job.id)]
    losses = [event.data["train_loss"] for event in reversed(events) if event.type == "metrics"]
    assert [float(row["train_loss"]) for row in rows] == losses
    stored = [checked(FineTuningJobCheckpoint, item) for item in client.fine_tuning.jobs.checkpoints.list(job.id)]
    assert (stored[0].fine_tuned_model_checkpoint, stored[0].step_number) == (job.fine_tuned_model, len(rows))
    # An older one may be about to be tidied away.
    names = ["tiny", *(item.fine_tuned_model_checkpoint for item in stored[:3])]
    assert len({first_token(client, name) for name in names}) == len(names)
    return rows


def test_the_pages_code_trains_a_supervised_job_and_queues_one_with_our_own_settings(
    embedded, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(openai, "OpenAI", lambda base_url, api_key: client)
    Path("train.jsonl").write_bytes(jsonl(chat_rows(12)))
    Path("valid.jsonl").write_bytes(jsonl(chat_rows(20)[12:]))
    first, second = re.findall(
        r"(?s)```python\n(.*?)```", PAGE.read_text().replace("Qwen/Qwen3-4B-Instruct-2507", "tiny")
    )
    script = {}

    exec(first, script)

    job = checked(FineTuningJob, script["job"])
    assert (job.hyperparameters.n_epochs, job.hyperparameters.batch_size) == (3, 4)
    rows = history(client, job)
    scores = [float(row["valid_loss"]) for row in rows if row["valid_loss"]]
    assert (len(rows), len(scores)) == (9, 9)
    assert scores[-1] < scores[0]
    assert job.trained_tokens == 3 * embedded.rest.call("GET", f"jobs/{job.id}")["preflight"]["tokens"]

    exec(second, script)

    # It waits for H100s, which this platform lacks.
    waiting = embedded.rest.wait(script["job"].id, lambda job: job["status"] == "queued")
    assert (waiting["spec"]["tuning"]["rank"], script["found"].id) == (64, waiting["id"])
    jobs = client.fine_tuning.jobs
    assert [act(waiting["id"]).status for act in (jobs.pause, jobs.resume, jobs.cancel)] == [
        "paused",
        "queued",
        "cancelled",
    ]


def test_dpo_on_a_file_whose_parts_came_in_parallel(client):
    content = jsonl(preference_rows())
    upload = client.uploads.create(
        bytes=len(content), filename="pairs.jsonl", mime_type="text/jsonl", purpose="fine-tune"
    )
    pieces = [content[start : start + 250] for start in range(0, len(content), 250)]
    with ThreadPoolExecutor(4) as threads:
        part_ids = list(threads.map(lambda piece: client.uploads.parts.create(upload.id, data=piece).id, pieces))
    done = checked(Upload, client.uploads.complete(upload.id, part_ids=part_ids, md5=hashlib.md5(content).hexdigest()))
    assert client.files.content(done.file.id).content == content

    asked = method("dpo", beta=0.2, n_epochs=2, batch_size=4, learning_rate_multiplier=100)
    job = succeeded(
        client, client.fine_tuning.jobs.create(model="tiny", training_file=done.file.id, method=asked, seed=1)
    )

    rows = history(client, job)
    assert float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"]) == pytest.approx(0.693, abs=1e-3)
    assert float(rows[-1]["train_accuracy"]) == 1


def test_reinforcement_trains_on_a_graders_scores(client):
    grader = {
        "type": "text_similarity",
        "name": "near",
        "input": "{{ sample.output_text }}",
        "reference": "{{ item.Words }}",
        "evaluation_metric": "fuzzy_match",
    }
    rows = [row | {"Words": "the quick brown fox"} for row in prompt_rows(8)]
    files = {"training_file": send_file(client, rows[:4]), "validation_file": send_file(client, rows[4:])}
    asked = method("reinforcement", grader, n_epochs=1, batch_size=2, eval_interval=1, learning_rate_multiplier=100)
    own = {"grpo": {"max_completion_tokens": 12}}

    job = succeeded(client, client.fine_tuning.jobs.create(model="tiny", method=asked, seed=1, extra_body=own, **files))

    assert job.method.reinforcement.grader.to_dict() == grader
    assert checked(FileObject, client.files.retrieve(job.training_file)).status == "processed"
    rows = history(client, job)
    assert [(0 < float(row["train_reward"]) < 1, row["valid_reward"] != "") for row in rows] == [(True, True)] * 2


def test_a_file_and_a_part_may_be_larger_than_other_requests(client):
    content = jsonl([{"text": f"{number} " + "a" * 2**20} for number in range(9)])
    described = {"filename": "long.jsonl", "bytes": len(content), "mime_type": "text/jsonl", "purpose": "fine-tune"}

    whole = client.files.create(file=content, purpose="fine-tune")
    joined = client.uploads.upload_file_chunked(file=content, **described).file

    for file in (whole, joined):
        assert client.files.content(file.id).content == content
        assert client.files.delete(file.id).deleted
