from datetime import timedelta

import openai
import pytest
from django.utils import timezone

from tests.support.fine_tuning import create_job, read_file, send_file
from tests.support.rest import chat_rows
from tuneyard.common.errors import UnavailableError
from tuneyard.jobs.datasets import create
from tuneyard.jobs.models import Dataset, Job, RetriedCall
from tuneyard.jobs.submit import retry_keys, submission
from tuneyard.platform.auth import rate_limits


@pytest.fixture
def new_job(sdk, machine):
    """Makes the same call each time."""
    file_id = read_file(sdk)
    return lambda **options: create_job(sdk, training_file=file_id, **options).id


def as_try(number):
    return {"extra_headers": {"X-Stainless-Retry-Count": str(number)}}


def interrupt_once(monkeypatch, module, name, action):
    def interrupted(*arguments, **named):
        monkeypatch.undo()
        action()
        return getattr(module, name)(*arguments, **named)

    monkeypatch.setattr(module, name, interrupted)


def test_a_create_whose_answers_are_lost_starts_one_job_and_an_equal_call_starts_another(new_job, wire):
    ids = []
    for wire.answers_to_lose in (2, 0, 1):
        ids.append(new_job())

    assert list(Job.objects.order_by("created_at").values_list("pk", flat=True)) == ids
    assert len({job.spec.training.seed for job in Job.objects.all()}) == 3


def test_a_first_try_that_never_arrived_does_not_swallow_the_next_call(new_job, wire):
    wire.requests_to_lose = 1

    assert new_job() != new_job()


@pytest.mark.parametrize(("slow", "quick"), [(0, 1), (1, 0)])
def test_tries_that_are_in_flight_together_start_one_job(new_job, monkeypatch, slow, quick):
    ids = []
    interrupt_once(monkeypatch, submission, "draft_job", lambda: ids.append(new_job(**as_try(quick))))

    ids.append(new_job(**as_try(slow)))

    assert ids == [Job.objects.get().id] * 2


def test_equal_calls_that_are_in_flight_together_start_two(new_job, monkeypatch):
    interrupt_once(monkeypatch, submission, "draft_job", new_job)

    new_job()

    assert Job.objects.count() == 2


@pytest.mark.parametrize(
    ("module", "name", "error"),
    [(submission, "draft_job", UnavailableError), (rate_limits, "count_request", rate_limits.RateLimitedError)],
)
def test_the_retry_of_a_try_that_failed_is_not_taken_for_an_earlier_call(new_job, monkeypatch, module, name, error):
    def fail():
        raise error("Try again.")

    earlier = new_job()
    interrupt_once(monkeypatch, module, name, fail)

    assert new_job() != earlier


def test_a_call_of_long_ago_is_forgotten(new_job):
    earlier = new_job()
    RetriedCall.objects.update(tried_at=timezone.now() - timedelta(hours=1))

    assert new_job(**as_try(1)) != earlier
    retry_keys.delete_old(timezone.now())
    assert RetriedCall.objects.count() == 1


def test_a_key_of_the_callers_own_wins(new_job):
    keyed = {"extra_headers": {"Idempotency-Key": "nightly"}}

    assert new_job(**keyed) == new_job(**keyed)
    with pytest.raises(openai.BadRequestError, match="with other settings"):
        new_job(metadata={"a": "b"}, **keyed)


def test_a_file_is_stored_and_deleted_once_however_often_it_is_tried(sdk, wire, monkeypatch):
    wire.answers_to_lose = 2
    ids = [send_file(sdk), send_file(sdk, chat_rows(3), **as_try(3))]
    interrupt_once(monkeypatch, create.limits, "require_storage_space", lambda: ids.append(send_file(sdk, **as_try(1))))

    assert send_file(sdk) == ids[2]
    assert Dataset.objects.count() == len(set(ids)) == 3
    wire.answers_to_lose = 1
    assert sdk.files.delete(ids[0]).deleted
