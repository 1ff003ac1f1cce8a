"""Whose validation starts when. A claim that is taken and left stands for a task that is still at work."""

import errno
from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.rest import chat_rows, jsonl
from tests.support.server import Member
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.models import Dataset, Job, Tokenization
from tuneyard.jobs.submit import validation
from tuneyard.jobs.validation_queue import claims, fair_share


@pytest.fixture
def called(monkeypatch):
    ids = []
    monkeypatch.setattr(claims, "send_to_server", lambda task, id: ids.append(id))
    return ids


def large_file(member):
    dataset_id = member.post_file(jsonl(chat_rows()))
    Dataset.objects.filter(pk=dataset_id).update(size=fair_share.SMALL_BYTES + 1)
    return dataset_id


def start(id):
    return claims.Claim(Job if id.startswith("job") else Dataset, id).take()


def reason(member, dataset_id):
    return member.call("GET", f"datasets/{dataset_id}")["waiting_reason"]


def test_a_team_leaves_a_process_for_others_and_small_work_waits_for_no_large_work(ada, machine):
    bob, eve = Member("bob"), Member("eve")
    adas, bobs, eves = [large_file(ada) for _ in range(3)], large_file(bob), large_file(eve)

    assert [start(id) for id in (*adas, bobs, eves)] == [True, True, False, True, False]

    assert "your team's other large" in reason(ada, adas[2])
    assert "your team's turn" in reason(eve, eves)
    assert reason(bob, bobs) is None
    assert eve.job(eve.validated_job())["status"] == "queued"


def test_teams_take_turns_however_much_each_has_in_line(ada, called, monkeypatch):
    monkeypatch.setattr(fair_share.celery, "LARGE_PROCESSES", 1)
    bob, eve = Member("bob"), Member("eve")
    names = {large_file(member): member.user.username for member in (ada, ada, ada, ada, bob, bob, eve)}
    assert sum(map(start, names)) == 1
    called.clear()

    Dataset.objects.exclude(claim="").update(status="ready")
    claims.resend_overdue(timezone.now())
    for dataset_id in called:
        validate_dataset(dataset_id)

    assert [names[id] for id in called] == ["ada", "bob", "eve", "ada", "bob", "ada"]
    assert set(Dataset.objects.values_list("status", "waiting_reason")) == {("ready", "")}


def test_a_dead_tasks_turn_ends_with_its_claim(ada, called):
    first, second = (ada.post_file(jsonl(chat_rows())) for _ in range(2))
    assert (start(first), start(second)) == (True, False)
    called.clear()

    claims.resend_overdue(timezone.now() + claims.CLAIM_LIFETIME + timedelta(seconds=1))

    assert second in called


def test_identical_jobs_wait_for_one_tokenising(ada, machine, called, monkeypatch):
    dataset_id = ada.upload()
    Dataset.objects.update(size=fair_share.SMALL_BYTES + 1)
    first, second = (ada.call("POST", "jobs", ada.spec(datasets=[dataset_id]))["id"] for _ in range(2))
    write, seen = validation.write_token_file, []

    def write_while_the_second_arrives(*arguments):
        validation.validate_job(second)
        seen.append(ada.job(second)["waiting_reason"])
        called.clear()
        write(*arguments)

    monkeypatch.setattr(validation, "write_token_file", write_while_the_second_arrives)
    validation.validate_job(first)
    assert called == [second]
    validation.validate_job(second)

    [why] = seen
    assert "the same data" in why
    assert (ada.job(second)["status"], Tokenization.objects.count()) == ("queued", 1)


def test_a_job_says_that_it_waits_for_its_dataset(ada, machine):
    job_id = ada.validated_job(datasets=[ada.post_file(jsonl(chat_rows()))])

    assert ada.job(job_id)["waiting_reason"] == "Waiting for rows.jsonl to be read."


@pytest.mark.parametrize("writer", ["tuneyard.jobs.submit.validation.write_token_file", "shutil.copyfile"])
def test_a_full_disk_is_named_and_waited_out(ada, machine, monkeypatch, writer):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    dataset_id = ada.upload()
    with monkeypatch.context() as full:
        full.setattr(writer, no_room)
        job = ada.job(ada.validated_job(datasets=[dataset_id]))
    assert job["status"] == "validating"
    assert job["waiting_reason"].startswith("The server's disk is full.")
    assert ada.read(ada.post_file(jsonl(chat_rows())))["status"] == "ready"

    validation.validate_job(job["id"])

    assert ada.job(job["id"])["status"] == "queued"
