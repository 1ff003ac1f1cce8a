"""The only module that changes the status of any work.

Lock the work before any of its attempts, so that transactions never wait on each other in a circle.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import end_reasons
from tuneyard.jobs.models import AnyWork, Attempt, Event, Work, model_of
from tuneyard.jobs.webhooks import outbox
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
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
# A failed job is requeued only when a user asks, so the caller must name this move with `only_from`.
_RETRIED_BY_USER = Status.FAILED, Status.QUEUED


@contextmanager
def locked(work_id: str) -> Iterator[AnyWork]:
    with transaction.atomic():
        yield model_of(work_id).objects.select_for_update().get(pk=work_id)


def lock_if_free(work_id: str) -> bool:
    """Inside a transaction."""
    return model_of(work_id).objects.select_for_update(skip_locked=True).filter(pk=work_id).exists()


@transaction.atomic
def move(work_id: str, target: Status, *, only_from: Status | None = None, **fields: Any) -> bool:
    """False, with nothing changed, when the work is in a state that `target` cannot follow."""
    kind = model_of(work_id)
    sources = [source for source in _SOURCES[target] if only_from in (None, source)]
    if (only_from, target) == _RETRIED_BY_USER:
        sources = [Status.FAILED]
    fields = kind.fields_on_entering(target) | fields
    if target in Work.ENDED:
        fields |= {"ended_at": timezone.now()}
    if not kind.objects.filter(pk=work_id, status__in=sources).update(status=target, **fields):
        return False
    events.status(work_id, target.value)
    if kind.HAS_WEBHOOKS:
        outbox.announce(work_id)
    if target in Work.ENDED:
        send_to_server(tasks.TIDY, work_id)
    return True


def explain_wait(work: AnyWork, reason: str) -> None:
    """Under the work's lock."""
    reason = events.storable(reason)
    if work.status == Status.QUEUED and work.waiting_reason != reason:
        work.row.update(waiting_reason=reason)
        events.record(work.id, [Event(type="waiting", data={"reason": reason})])


def fail(work_id: str, failure: Failure, *, resumable: bool = False, **fields: Any) -> None:
    with locked(work_id) as work:
        if not work.has_ended:
            events.log(work_id, failure.message, "error")
            error = events.storable(failure.model_dump(include={"code", "message", "traceback"}))
            if resumable and (kept := work.fields_kept_for_resuming()) is not None:
                error["resumable"], fields = True, fields | kept
            move(work_id, Status.FAILED, error=error, **fields)


def cancel(work_id: str) -> None:
    interrupt(work_id, Status.CANCELLED, "cancel")


def interrupt(work_id: str, target: Status, order: Order) -> None:
    with locked(work_id) as work:
        if work.status == target:
            return
        if not move(work_id, target):
            raise ConflictError(f"You cannot {order} this {work.called()}, whose status is {work.status}.")
        give_order(work.attempts.all(), order)


def give_order(attempts: QuerySet[Attempt], order: Order) -> None:
    """Under their work's lock."""
    live = attempts.filter(ended_at=None)
    live.filter(accepted_at=None).update(
        order=order, ended_at=timezone.now(), outcome=Attempt.Outcome.STOPPED, end_reason=end_reasons.BY_ORDER[order]
    )
    # An accepted attempt keeps its devices until its supervisor answers or its lease ends.
    live.update(order=order)
