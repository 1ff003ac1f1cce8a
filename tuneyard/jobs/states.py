"""The only module that changes the status of a job or an export.

Lock the work before any of its attempts, so that transactions never wait on each other in a circle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.utils import timezone

from tuneyard.jobs import events
from tuneyard.jobs.models import AnyWork, Attempt, Event, Work, kind_of
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.events import Failure
from tuneyard.spec.worker import Order

Status = Work.Status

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
def locked(work_id: str) -> Iterator[AnyWork]:
    with transaction.atomic():
        yield kind_of(work_id).objects.select_for_update().get(pk=work_id)


@transaction.atomic
def move(work_id: str, target: Status, *, only_from: Status | None = None, **fields: Any) -> bool:
    """False, with nothing changed, when the work is in a state that `target` cannot follow."""
    kind = kind_of(work_id)
    sources = [source for source in _SOURCES[target] if only_from in (None, source)]
    fields = kind.fields_on_entering(target) | fields
    if target in Work.ENDED:
        fields |= {"ended_at": timezone.now()}
    if not kind.objects.filter(pk=work_id, status__in=sources).update(status=target, **fields):
        return False
    events.record(work_id, [Event(type="status", data={"status": target.value})])
    if target in Work.ENDED:
        send_to_server(tasks.TIDY, work_id)
    return True


def explain_wait(work: AnyWork, reason: str) -> None:
    """Under the work's lock."""
    reason = events.storable(reason)
    if work.status == Status.QUEUED and work.waiting_reason != reason:
        work.row.update(waiting_reason=reason)
        events.record(work.id, [Event(type="waiting", data={"reason": reason})])


def fail(work_id: str, failure: Failure, **fields: Any) -> None:
    with locked(work_id) as work:
        if not work.has_ended:
            events.log(work_id, failure.message, "error")
            error = events.storable(failure.model_dump(exclude={"retry", "next_layout"}))
            move(work_id, Status.FAILED, error=error, **fields)


def cancel(work_id: str) -> None:
    _interrupt(work_id, Status.CANCELLED, "cancel")


def pause(job_id: str) -> None:
    _interrupt(job_id, Status.PAUSED, "pause")


def resume(job_id: str) -> None:
    with locked(job_id) as job:
        already = job.status in (Status.QUEUED, Status.RUNNING)
        reason = "Waiting for the pause's checkpoint to be stored." if job.attempts.filter(ended_at=None) else ""
        if not already and not move(job_id, Status.QUEUED, only_from=Status.PAUSED, waiting_reason=reason):
            raise ConflictError(f"Only a paused job can be resumed, and this job's status is {job.status}.")


def _interrupt(work_id: str, target: Status, order: Order) -> None:
    with locked(work_id) as work:
        if work.status == target:
            return
        if not move(work_id, target):
            raise ConflictError(f"You cannot {order} this {work.NOUN}, whose status is {work.status}.")
        live = work.attempts.filter(ended_at=None)
        live.filter(accepted_at=None).update(ended_at=timezone.now(), outcome=Attempt.Outcome.STOPPED)
        # An accepted attempt keeps its devices until its supervisor answers or its lease ends.
        live.update(order=order)
