"""The only module that changes a job's status.

Lock the job before any of its attempts, so that transactions never wait on each other in a circle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.utils import timezone

from tuneyard.jobs import events
from tuneyard.jobs.models import Attempt, Event, Job
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.events import Failure
from tuneyard.spec.worker import Order

Status = Job.Status

# A paused or requeued job can still succeed or fail: its attempt may have been past its last step when told to stop.
_SOURCES = {
    Status.QUEUED: [Status.VALIDATING, Status.RUNNING, Status.PAUSED],
    Status.RUNNING: [Status.QUEUED],
    Status.PAUSED: [Status.QUEUED, Status.RUNNING],
    Status.SUCCEEDED: [Status.RUNNING, Status.PAUSED, Status.QUEUED],
    Status.FAILED: [Status.VALIDATING, Status.QUEUED, Status.RUNNING, Status.PAUSED],
    Status.CANCELLED: [Status.VALIDATING, Status.QUEUED, Status.RUNNING, Status.PAUSED],
}


@contextmanager
def locked(job_id: str) -> Iterator[Job]:
    with transaction.atomic():
        yield Job.objects.select_for_update().get(pk=job_id)


@transaction.atomic
def move(job_id: str, target: Status, *, only_from: Status | None = None, **fields: Any) -> bool:
    """False, with nothing changed, when the job is in a state that `target` cannot follow."""
    sources = [source for source in _SOURCES[target] if only_from in (None, source)]
    fields = {"phase": "", "waiting_reason": ""} | fields
    if target in Job.ENDED:
        fields |= {"ended_at": timezone.now(), "encrypted_wandb_key": ""}
    if not Job.objects.filter(pk=job_id, status__in=sources).update(status=target, **fields):
        return False
    events.record(job_id, [Event(type="status", data={"status": target.value})])
    return True


@transaction.atomic
def fail(job_id: str, failure: Failure, **fields: Any) -> None:
    if not Job.objects.select_for_update().get(pk=job_id).has_ended:
        events.log(job_id, failure.message, "error")
        move(
            job_id, Status.FAILED, error=events.storable(failure.model_dump(exclude={"retry", "next_layout"})), **fields
        )


def cancel(job_id: str) -> None:
    _interrupt(job_id, Status.CANCELLED, "cancel")


def pause(job_id: str) -> None:
    _interrupt(job_id, Status.PAUSED, "pause")


def resume(job_id: str) -> None:
    with locked(job_id) as job:
        already = job.status in (Status.QUEUED, Status.RUNNING)
        reason = "Waiting for the pause's checkpoint to be stored." if job.attempts.filter(ended_at=None) else ""
        if not already and not move(job_id, Status.QUEUED, only_from=Status.PAUSED, waiting_reason=reason):
            raise ConflictError(f"Only a paused job can be resumed, and this job's status is {job.status}.")


def _interrupt(job_id: str, target: Status, order: Order) -> None:
    with locked(job_id) as job:
        if job.status == target:
            return
        if not move(job_id, target):
            raise ConflictError(f"You cannot {order} a job whose status is {job.status}.")
        live = Attempt.objects.filter(job=job, ended_at=None)
        live.filter(accepted_at=None).update(ended_at=timezone.now(), outcome=Attempt.Outcome.STOPPED)
        # An accepted attempt keeps its devices until its supervisor answers or its lease ends.
        live.update(order=order)
