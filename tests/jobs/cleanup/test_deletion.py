from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.rest import chat_rows, jsonl
from tests.support.server import add_region
from tuneyard.jobs.cleanup.periodic import clean_up
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset, TrashedFolder
from tuneyard.jobs.submit import validation


def stored(home, name=""):
    """The files in the storage whose paths hold `name`, after a sweep."""
    clean_up(timezone.now())
    return [path for path in (home / "storage").rglob("*") if path.is_file() and name in str(path)]


def exported(ada, machine, *source_ids):
    export_id = ada.call("POST", "exports", {"sources": [{"id": id} for id in source_ids]})["id"]
    return machine.complete(export_id)


def test_deleting_a_job_and_its_dataset_leaves_the_storage_empty(ada, machine, home):
    dataset = ada.upload()
    job_id = machine.complete(ada.validated_job(datasets=[dataset]), 1, 2)
    export_id = exported(ada, machine, job_id)
    assert all(stored(home, name) for name in (job_id, export_id, dataset))

    ada.call("DELETE", f"jobs/{job_id}")
    assert stored(home) == stored(home, dataset) != []
    ada.call("DELETE", f"datasets/{dataset}")

    assert stored(home) == []
    for path in (f"jobs/{job_id}", f"exports/{export_id}", f"datasets/{dataset}"):
        ada.refusal("GET", path, status=404)
    assert not Dataset.with_deleted.exists()


def test_a_job_is_deleted_only_once_its_worker_has_stopped(ada, machine):
    job_id = ada.validated_job()
    run = machine.take(job_id)
    assert "Cancel it first" in ada.refusal("DELETE", f"jobs/{job_id}", status=409)["message"]
    ada.call("POST", f"jobs/{job_id}/cancel")
    assert "still stopping" in ada.refusal("DELETE", f"jobs/{job_id}", status=409)["message"]

    run.finish("stopped")
    ada.call("DELETE", f"jobs/{job_id}")

    run.refusal("POST", "report", {}, status=401)


def test_a_job_outlives_its_dataset_and_can_still_be_exported(ada, machine, home):
    dataset = ada.upload([*chat_rows(), {"messages": [{"role": "confidential"}]}], skip_bad_rows=True)
    job_id = ada.validated_job(datasets=[dataset])
    assert job_id in ada.refusal("DELETE", f"datasets/{dataset}", status=409)["message"]
    pinned = ada.job(machine.complete(job_id))["data"]

    ada.call("DELETE", f"datasets/{dataset}")

    assert stored(home, dataset) == []
    assert ada.call("GET", "datasets")["results"] == []
    assert "confidential" not in str(list(Dataset.with_deleted.values("readings__stored_report")))
    assert "no dataset" in ada.refusal("POST", "jobs", ada.spec(datasets=[dataset]))["message"]
    assert ada.job(job_id)["data"] == pinned
    assert ada.browser().get(f"/jobs/{job_id}").status_code == 200
    assert ada.call("GET", f"exports/{exported(ada, machine, job_id)}")["status"] == "succeeded"
    ada.call("DELETE", f"jobs/{job_id}")
    assert not Dataset.with_deleted.exists()


@pytest.mark.parametrize(
    ("parent_tuning", "child_tuning", "stands_alone"),
    [("lora", "lora", True), ("lora", "full", True), ("full", "full", True), ("full", "lora", False)],
)
def test_weights_stay_while_a_later_job_needs_them(ada, machine, home, parent_tuning, child_tuning, stands_alone):
    parent = machine.complete(ada.validated_job(tuning={"type": parent_tuning}))
    child = ada.validated_job(start_from=parent, tuning={"type": child_tuning})
    assert child in ada.refusal("DELETE", f"jobs/{parent}", status=409)["message"]
    machine.complete(child)

    assert ada.send("DELETE", f"jobs/{parent}").status_code == (204 if stands_alone else 409)

    assert bool(stored(home, parent)) != stands_alone
    assert ada.call("GET", f"exports/{exported(ada, machine, child)}")["status"] == "succeeded"


def test_an_export_of_two_jobs_goes_with_the_last_of_them(ada, machine, home):
    first, second = (machine.complete(ada.validated_job()) for _ in range(2))
    export_id = ada.call("POST", "exports", {"sources": [{"id": first}, {"id": second}]})["id"]
    assert export_id in ada.refusal("DELETE", f"jobs/{first}", status=409)["message"]
    machine.complete(export_id)

    ada.call("DELETE", f"jobs/{first}")
    assert stored(home, export_id)
    assert [source["job"] for source in ada.call("GET", f"exports/{export_id}")["sources"]] == [first, second]
    assert ada.browser().get(f"/jobs/{second}").status_code == 200

    ada.call("DELETE", f"jobs/{second}")
    assert stored(home, export_id) == []


def test_a_refused_deletion_takes_none_of_the_jobs_exports(ada, machine, home):
    parent = machine.complete(ada.validated_job())
    export_id = exported(ada, machine, parent)
    ada.validated_job(start_from=parent)

    ada.refusal("DELETE", f"jobs/{parent}", status=409)

    assert stored(home, export_id)
    assert ada.call("GET", f"exports/{export_id}")["files"]


def test_an_export_or_a_checkpoint_can_go_alone(ada, machine, home):
    job_id = ada.validated_job()
    run = machine.take(job_id)
    for step in (1, 2):
        run.commit("checkpoint", step)
    path = f"jobs/{job_id}/checkpoints/{ada.checkpoints(job_id)[1]}"
    ada.refusal("DELETE", path, status=409)
    run.commit("result", 10)
    run.finish("succeeded")
    export_id = exported(ada, machine, job_id)

    ada.call("DELETE", path)
    ada.call("DELETE", f"exports/{export_id}")

    assert {file.parent.name for file in stored(home, job_id)} == {"checkpoint-2", "result"}
    assert stored(home, export_id) == []


def test_a_checkpoint_that_was_kept_for_a_deleted_job_is_swept(ada, machine, home, django_capture_on_commit_callbacks):
    parent = ada.validated_job(training={"keep_checkpoints": 1})
    run = machine.take(parent)
    run.commit("checkpoint", 1)
    child = machine.complete(ada.validated_job(start_from=ada.checkpoints(parent)[1]))
    run.commit("checkpoint", 2)
    run.commit("result", 10)
    run.finish("succeeded")
    assert stored(home, "checkpoint-1")

    with django_capture_on_commit_callbacks(execute=True):
        ada.call("DELETE", f"jobs/{child}")

    assert stored(home, "checkpoint-1") == []


def test_a_dataset_stays_until_its_copy_has_been_made(ada, home):
    add_region("far")
    storage = ada.call("POST", "storages", {"name": "far", "region": "far"})["id"]
    dataset = ada.upload()
    copy = ada.call("POST", f"datasets/{dataset}/copy", {"storage": storage})["id"]
    ada.refusal("DELETE", f"datasets/{dataset}", status=409)
    ada.read(copy)

    ada.call("DELETE", f"datasets/{dataset}")

    assert stored(home) == stored(home, copy) != []
    assert ada.browser().get(f"/datasets/{copy}").status_code == 200


def test_what_a_task_writes_after_the_deletion_is_cleared_too(ada, home, monkeypatch):
    dataset, write_sample = ada.post_file(jsonl(chat_rows())), readings.write_sample

    def delete_meanwhile(*arguments):
        ada.call("DELETE", f"datasets/{dataset}")
        assert stored(home) == []
        write_sample(*arguments)

    monkeypatch.setattr(readings, "write_sample", delete_meanwhile)
    validate_dataset(dataset)

    assert stored(home) == []
    clean_up(timezone.now() + timedelta(days=2))
    assert not TrashedFolder.objects.exists()


def test_a_cancelled_validation_adds_nothing_to_a_dataset_that_was_then_deleted(ada, machine, home, monkeypatch):
    dataset, write_token_file = ada.upload(), validation.write_token_file
    job_id = ada.call("POST", "jobs", ada.spec(datasets=[dataset]))["id"]

    def delete_meanwhile(*arguments):
        write_token_file(*arguments)
        ada.call("POST", f"jobs/{job_id}/cancel")
        ada.call("DELETE", f"datasets/{dataset}")
        clean_up(timezone.now())

    monkeypatch.setattr(validation, "write_token_file", delete_meanwhile)
    validation.validate_job(job_id)
    clean_up(timezone.now() + timedelta(days=2))

    assert stored(home) == []
    assert not Dataset.with_deleted.filter(readings__tokenizations__isnull=False).exists()
    assert ada.job(job_id)["status"] == "cancelled"
