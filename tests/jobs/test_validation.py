"""The `validating` state of jobs, and the claims that its tasks hold."""

from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.rest import answer_rows, chat_rows, jsonl
from tuneyard.jobs import claims, states, validation
from tuneyard.jobs.models import Dataset, Job, ModelVersion, Tokenization
from tuneyard.jobs.stores.base import StoreError

pytestmark = pytest.mark.usefixtures("machine")

ALPACA = [{"instruction": f"Say {number}", "input": "", "output": str(number)} for number in range(6)]


def messages(report):
    return " ".join(problem["message"] for problem in report["problems"])


def test_datasets_of_different_shapes_mix_beside_an_evaluation_file(ada, machine):
    job_id = ada.validated_job(
        datasets=[ada.upload(), ada.upload(ALPACA)], evaluation={"dataset": ada.upload(ALPACA[:2])}
    )

    report = ada.job(job_id)["preflight"]
    assert (report["train_rows"], report["evaluation_rows"], report["overlapping_rows"], report["steps"]) == (
        30,
        2,
        2,
        4,
    )
    grant = machine.take(job_id).grant
    assert len({file["name"] for file in [*grant["train_files"], grant["evaluation_file"]]}) == 3


def test_data_is_tokenised_once_for_each_length_and_again_when_its_file_is_damaged(ada, home):
    datasets = [ada.upload()]
    for settings in ({}, {"training": {"learning_rate": 0.01}}, {"training": {"max_tokens": 512}}):
        ada.validated_job(datasets=datasets, **settings)
    assert Tokenization.objects.count() == 2

    for path in home.glob("storage/**/*.arrow"):
        path.write_bytes(path.read_bytes()[::-1])

    assert ada.job(ada.validated_job(datasets=datasets))["status"] == "queued"
    assert Tokenization.objects.count() == 3


def test_rows_are_read_again_for_the_jobs_own_method(ada):
    questions = ada.upload([{"question": f"{number} + 1?", "answer": f"So.\n#### {number + 1}"} for number in range(4)])

    job = ada.job(ada.validated_job(datasets=[questions], method="grpo"))

    assert job["status"] == "queued"
    view = ada.call("GET", f"datasets/{questions}/tokens?model=tiny&method=grpo")
    assert "So." not in "".join(span["text"] for span in view["sequences"][0])


def test_a_job_with_nothing_to_learn_fails_before_it_is_queued(ada):
    job = ada.job(ada.validated_job(training={"max_tokens": 8}))

    assert (job["status"], job["error"]["code"]) == ("failed", "preflight_failed")
    assert job["preflight"]["left_out_rows"] == 24


def test_a_job_that_cannot_fit_names_the_gpus_that_would_do(ada):
    ModelVersion.objects.update(parameters=50_000_000_000)

    job = ada.job(ada.validated_job())

    assert job["status"] == "failed"
    assert "H200" in job["error"]["message"]


def test_time_is_estimated_once_a_job_has_run_on_that_gpu_type(ada, machine):
    first = ada.validated_job()
    assert ada.job(first)["preflight"]["seconds"] is None
    run = machine.take(first)
    run.train(1, 3)
    run.commit("result", 3)
    run.finish("succeeded")

    def seconds(**settings):
        return ada.job(ada.validated_job(training={"max_steps": 10, "batch_size": 16}, **settings))["preflight"][
            "seconds"
        ]

    assert seconds() == pytest.approx(10 * 2 * 2)
    assert seconds(resources={"gpu_type": "A100"}) is None


def test_the_quick_preflight_scales_a_sample_and_saves_nothing(ada):
    spec = ada.spec(datasets=[ada.upload(chat_rows(1000))], evaluation={"fraction": 0})

    quick = ada.call("POST", "jobs/preflight", spec)

    assert not Job.objects.exists()
    whole = ada.job(ada.validated_job(**spec))["preflight"]
    assert (quick["sampled"], whole["sampled"]) == (True, False)
    assert quick["steps"] == whole["steps"] == 125
    assert quick["tokens"] == pytest.approx(whole["tokens"], rel=0.01)


def test_the_quick_preflight_explains_a_method_that_the_data_does_not_suit(ada):
    spec = ada.spec(datasets=[ada.upload(answer_rows())], method="sft")

    assert "unusable for SFT" in ada.refusal("POST", "jobs/preflight", spec)["message"]


def test_a_job_keeps_the_rows_that_it_was_submitted_with(ada):
    dataset = ada.upload(ALPACA)
    job = ada.call("POST", "jobs", ada.spec(datasets=[dataset]))
    ada.call("PATCH", f"datasets/{dataset}", {"options": {"columns": {"text": "output"}}})
    assert ada.read(dataset)["format"] != "alpaca"

    validation.validate_job(job["id"])

    assert ada.job(job["id"])["data"] == job["data"]


def test_skipped_rows_are_counted_in_the_preflight(ada):
    dataset = ada.upload(jsonl(ALPACA) + b"[\n", skip_bad_rows="true")

    assert "1 bad row" in messages(ada.job(ada.validated_job(datasets=[dataset]))["preflight"])


def test_a_job_cancelled_during_its_preflight_is_not_queued(ada, monkeypatch):
    job_id = ada.call("POST", "jobs", ada.spec())["id"]
    monkeypatch.setattr(validation, "estimate_seconds", lambda job, report: states.cancel(job_id))

    validation.validate_job(job_id)

    assert ada.job(job_id)["status"] == "cancelled"


def test_a_dead_tasks_claim_is_taken_over_and_its_owner_can_no_longer_write(ada):
    dataset = ada.post_file(jsonl(ALPACA))
    dead = claims.Claim(Dataset, dataset)
    assert dead.take()
    assert ada.read(dataset)["status"] == "validating"

    claims.resend_overdue(timezone.now() + claims.CLAIM_LIFETIME + timedelta(seconds=1))

    assert not dead.row.exists()
    assert ada.read(dataset)["status"] == "ready"


def test_a_store_that_stays_away_fails_the_dataset_with_its_reason(ada, monkeypatch):
    def away(*arguments):
        raise StoreError("The store is away.")

    dataset = ada.post_file(jsonl(ALPACA))
    monkeypatch.setattr("tuneyard.jobs.stores.folder.FolderStore.get_file", away)
    statuses = []
    for _ in range(claims.MAX_CLAIMS):
        claims.resend_overdue(timezone.now() + timedelta(hours=len(statuses) + 1))
        statuses.append(ada.read(dataset)["status"])

    assert statuses == ["validating"] * (claims.MAX_CLAIMS - 1) + ["invalid"]
    assert messages(ada.read(dataset)) == "The store is away."
