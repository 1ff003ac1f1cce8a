"""/v1/batches through the real SDK, which checks each answer against its own types."""

import codecs
import json
from datetime import timedelta

import openai
import pytest
from django.utils import timezone
from openai.types.chat import ChatCompletion

from tests.support.batches import CHAT, Answering, batch_file, request, settle
from tests.support.rest import jsonl
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.models import Checkpoint, Generation, Quota
from tuneyard.spec import batch as limits

THREE = [request(name, f"Ticket {name}") for name in "abc"]


@pytest.fixture
def start(ada, sdk, machine):
    def start(requests=THREE, **more):
        batch = sdk.batches.create(
            input_file_id=batch_file(ada, requests), endpoint=CHAT, completion_window="24h", **more
        )
        assert batch.status == "validating"
        validate_generation(batch.id)
        return sdk.batches.retrieve(batch.id)

    return start


def lines_of(sdk, file_id):
    return [json.loads(line) for line in sdk.files.content(file_id).read().splitlines()]


def said(line):
    return [choice.message.content for choice in ChatCompletion(**line["response"]["body"]).choices]


def test_each_request_gets_its_response_and_a_bad_body_fails_alone(ada, sdk, machine, start, tiny_model):
    bad = request("hot", "Hi", temperature=9), request("live", "Hi", stream=True)
    batch = start([THREE[0], *bad, request("two \ud800", "Ticket b", n=2, stop="ll")], metadata={"run": "7"})
    assert (batch.status, batch.request_counts.total, batch.request_counts.failed) == ("in_progress", 4, 2)

    worker = Answering(machine, batch.id, tiny_model)
    assert [sample["max_tokens"] for sample in worker.samples] == [limits.REPLY_TOKENS] * 2
    worker.finish(lambda prompt: ["billing"] if "Ticket a" in prompt else ["billing", "sales"])
    assert sdk.batches.retrieve(batch.id).status == "finalizing"
    settle(batch.id)

    [done] = sdk.batches.list()
    assert (done.status, done.metadata, done.model) == ("completed", {"run": "7"}, "tiny")
    assert (done.request_counts.completed, done.request_counts.failed, done.usage.output_tokens) == (2, 2, 7 + 4 + 5)
    answers = {line["custom_id"]: said(line) for line in lines_of(sdk, done.output_file_id)}
    assert answers == {"a": ["billing"], "two \ud800": ["bi", "sales"]}
    refusals = {
        line["custom_id"]: line["response"]["body"]["error"]["param"] for line in lines_of(sdk, done.error_file_id)
    }
    assert refusals == {"hot": "temperature", "live": "stream"}
    assert {file.id for file in sdk.files.list(purpose="batch_output")} == {done.output_file_id, done.error_file_id}
    assert not list(sdk.files.list(purpose="fine-tune"))
    assert not Checkpoint.objects.exists()
    assert ada.call("GET", "evaluations")["results"] == []


def test_a_cancelled_batch_hands_over_what_it_had_saved_also_in_a_lost_attempt(sdk, machine, start, tiny_model):
    batch = start()
    Answering(machine, batch.id, tiny_model).save("checkpoint", {2: ["third"]})
    lifecycle.expire_leases(timezone.now() + timedelta(days=1))
    second = Answering(machine, batch.id, tiny_model)
    assert len(second.run.assignment["task"]["saved"]) == 1

    assert sdk.batches.cancel(batch.id).status == "cancelling"
    settle(batch.id)
    assert sdk.batches.retrieve(batch.id).status == "cancelling"
    second.run.finish("stopped")
    settle(batch.id)

    done = sdk.batches.retrieve(batch.id)
    assert (done.status, [said(line) for line in lines_of(sdk, done.output_file_id)]) == ("cancelled", [["third"]])
    assert [line["error"]["code"] for line in lines_of(sdk, done.error_file_id)] == ["batch_cancelled"] * 2


def test_one_that_is_cancelled_in_the_queue_has_no_files(sdk, start):
    sdk.batches.cancel((batch := start()).id)
    settle(batch.id)
    done = sdk.batches.retrieve(batch.id)
    assert (done.status, done.output_file_id, done.request_counts.completed) == ("cancelled", None, 0)


def test_a_file_as_windows_saves_it_is_read_like_a_clean_one(start):
    assert start(codecs.BOM_UTF8 + jsonl(THREE).replace(b"\n", b"\r\n\r\n")).request_counts.total == 3


def test_faults_in_the_lines_fail_the_batch_by_their_line_before_it_is_queued(start):
    lines = [THREE[0], THREE[0], request("b", "Hi", "other"), THREE[2] | {"url": "/v1/embeddings"}, [1]]
    batch = start(jsonl(lines) + b"{\n\xff\n")
    assert batch.status == "failed"
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (2, "duplicate_custom_id"),
        (3, "mismatched_model"),
        (4, "invalid_url"),
        (5, "invalid_request"),
        (6, "invalid_json_line"),
        (7, "invalid_json_line"),
    ]
    [error] = start([request("a", "Hi", temperature=9)]).errors.data
    assert "No request can be answered" in error.message


def test_what_cannot_start_is_refused_at_once(ada, sdk, machine, monkeypatch):
    def refusal(file, endpoint=CHAT):
        with pytest.raises(openai.APIStatusError) as refused:
            sdk.batches.create(input_file_id=file, endpoint=endpoint, completion_window="24h")
        return refused.value.body["message"]

    assert 'purpose="batch"' in refusal(ada.upload())
    assert "has no requests" in refusal(batch_file(ada, b"\n"))
    assert "Did you mean 'tiny'?" in refusal(batch_file(ada, [request("a", "Hi", "tinny")]))
    good = batch_file(ada, THREE)
    assert "/v1/completions" in refusal(good, "/v1/embeddings")
    Quota.objects.create(team=ada.team, gpu_hours=0)
    assert "no GPU time" in refusal(good)
    assert not Generation.objects.exists()
    monkeypatch.setattr(limits, "MOST_BYTES", 10)
    with pytest.raises(openai.APIStatusError, match="make a batch of each part"):
        sdk.files.create(file=jsonl(THREE), purpose="batch")


def test_its_file_is_no_dataset_and_is_kept_while_the_batch_needs_it(ada, sdk, machine, start, tiny_model):
    batch = start()
    file = batch.input_file_id
    assert (sdk.files.retrieve(file).status, ada.call("GET", f"datasets/{file}")["status"]) == ("processed", "stored")
    for method, path, body in [("POST", "jobs", ada.spec(datasets=[file])), ("PATCH", f"datasets/{file}", {})]:
        assert "a batch's file" in ada.refusal(method, path, body)["message"]
    assert "in use by" in ada.refusal("DELETE", f"datasets/{file}", status=409)["message"]

    Answering(machine, batch.id, tiny_model).finish(lambda _: ["billing"])
    sdk.files.delete(file)
    settle(batch.id)
    output = sdk.batches.retrieve(batch.id).output_file_id
    assert len(lines_of(sdk, output)) == 3
    sdk.files.delete(output)
    retention.tidy(batch.id)
    assert ada.send("DELETE", f"storages/{ada.storage.id}").status_code < 300


def test_an_output_that_could_not_be_written_is_written_again(ada, sdk, machine, start, tiny_model, monkeypatch):
    batch = start()
    Answering(machine, batch.id, tiny_model).finish(lambda _: ["billing"])
    with monkeypatch.context() as broken:
        broken.setattr("tuneyard.jobs.batches.outputs.responses", lambda *_: 1 / 0)
        settle(batch.id)
    [error] = sdk.batches.retrieve(batch.id).errors.data

    ada.call("POST", error.message.partition("POST /api/v1/")[2].rstrip("."), {})
    settle(batch.id)

    assert len(lines_of(sdk, sdk.batches.retrieve(batch.id).output_file_id)) == 3
