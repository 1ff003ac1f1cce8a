"""An attempt's life on the server: accepted, reporting under its lease, then finished or lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.conf import settings
from django.utils import timezone

from tuneyard.jobs import events, reports, states
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, GpuWork, Work, Worker
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import events as reported
from tuneyard.spec import tasks
from tuneyard.spec.errors import ConflictError, StaleAttemptError
from tuneyard.spec.worker import Finish, Report, ReportReply

Status = Work.Status
Outcome = Attempt.Outcome


def new_lease() -> datetime:
    return timezone.now() + timedelta(seconds=settings.LEASE_SECONDS)


@contextmanager
def live(attempt: Attempt) -> Iterator[Attempt]:
    """The attempt, read again under its work's lock. Every write on an attempt's behalf happens inside this."""
    with states.locked(attempt.work_id) as work:
        current = Attempt.objects.get(pk=attempt.pk)
        require_live(current)
        setattr(current, work.NOUN, work)
        yield current


def require_live(attempt: Attempt) -> None:
    if attempt.ended_at is not None:
        raise StaleAttemptError(f"{attempt.id} has ended ({attempt.outcome}). Stop, and write nothing more.")


def accept(attempt: Attempt) -> Attempt:
    """Safe to repeat: the broker and the heartbeat both deliver an assignment."""
    with live(attempt) as attempt:
        if attempt.accepted_at is None:
            attempt.accepted_at, attempt.lease_expires_at = timezone.now(), new_lease()
            if attempt.worker.launcher == "local":
                _start(attempt)
            attempt.save()
        return attempt


def _start(attempt: Attempt) -> None:
    attempt.started_at = timezone.now()
    if not attempt.only_prepares:
        work = attempt.work
        states.move(work.id, Status.RUNNING, started_at=work.started_at or attempt.started_at)
        devices = f" with {work.gpus} × {work.gpu_type_id}" if isinstance(work, GpuWork) else ""
        events.log(work.id, f"Running on {attempt.worker.name}{devices}.")


def report(attempt: Attempt, report: Report) -> ReportReply:
    with live(attempt) as attempt:
        attempt.reported_at, attempt.lease_expires_at = timezone.now(), new_lease()
        if report.waiting_reason:
            states.explain_wait(attempt.work, report.waiting_reason)
        elif attempt.started_at is None:
            _start(attempt)
        if report.devices_released:
            attempt.devices_released_at = attempt.devices_released_at or attempt.reported_at
        # A report whose answer was lost is sent again.
        if fresh := [event for event in report.events if event.number > attempt.last_event]:
            attempt.last_event = fresh[-1].number
            if not attempt.work.has_ended:
                reports.apply(attempt.work, fresh)
        attempt.save()
        return ReportReply.model_validate({"order": attempt.order or None})


def finish(attempt: Attempt, finish: Finish) -> None:
    with live(attempt) as attempt:
        needs_result = finish.outcome == "succeeded" and not attempt.only_prepares
        if needs_result and not attempt.checkpoints.filter(kind="result").exists():
            raise ConflictError("An attempt cannot succeed before it has committed its result.")
        failure = finish.failure
        if finish.outcome == "failed" and failure is None:
            failure = reported.Failure(code="unknown", message="The attempt failed and gave no reason.", retry=True)
        _end(attempt, Outcome(finish.outcome), failure)


def lose(attempt: Attempt, why: str, *, expired_at: datetime | None = None) -> None:
    """With `expired_at`, only if the lease has not been renewed past that time meanwhile."""
    try:
        with live(attempt) as attempt:
            if expired_at is None or attempt.lease_expires_at < expired_at:
                _end(attempt, Outcome.LOST, reported.Failure(code="attempt_lost", message=why, retry=True))
    except StaleAttemptError:
        return  # It finished first.


def expire_leases(now: datetime) -> None:
    for attempt in Attempt.objects.filter(ended_at=None, lease_expires_at__lt=now).select_related("worker"):
        why = f"{attempt.worker.name} sent nothing for {settings.LEASE_SECONDS:.0f} seconds."
        lose(attempt, f"{why} Check that it is running and can reach the server.", expired_at=now)


def _end(attempt: Attempt, outcome: Outcome, failure: reported.Failure | None) -> None:
    work = attempt.work
    if attempt.checkpoints.filter(kind="result").exists():
        # The result is whole once it is committed, whatever became of its supervisor afterwards.
        outcome, failure = Outcome.SUCCEEDED, None
    attempt.ended_at, attempt.outcome = timezone.now(), outcome
    attempt.failure = failure and events.storable(failure.model_dump())
    attempt.save()
    if not attempt.only_prepares:
        send_to_server(tasks.TIDY, work.id)
    if work.has_ended:
        return
    work.row.update(phase="")

    if outcome == Outcome.SUCCEEDED and attempt.only_prepares:
        # Without this the scheduler would order the download again before the worker's next heartbeat.
        worker = Worker.objects.filter(pk=attempt.worker_id)
        worker.update(model_keys=[*attempt.worker.model_keys, work.model.ref.key])
    elif outcome == Outcome.SUCCEEDED:
        states.move(work.id, Status.SUCCEEDED)
    elif failure is None or attempt.accepted_at is None:
        # An orderly stop, or a worker that never started it: neither counts against the work.
        events.log(work.id, f"Stopped on {attempt.worker.name}. {_next_start(work)}")
        states.move(work.id, Status.QUEUED, only_from=Status.RUNNING)
    else:
        _retry_or_fail(work, failure)


def _retry_or_fail(work: AnyWork, failure: reported.Failure) -> None:
    count = work.failure_count + 1
    if not failure.retry:
        states.fail(work.id, failure)
    elif failure.next_layout:
        # Not counted: each layout is smaller than the last, and the smallest has no next one.
        events.log(work.id, f"{failure.message} {_next_start(work)}", "warning")
        states.move(work.id, Status.QUEUED, only_from=Status.RUNNING)
    elif count >= settings.MAX_FAILURES:
        message = f"{count} attempts in a row failed. The last one: {failure.message}"
        states.fail(work.id, failure.model_copy(update={"message": message}))
    else:
        events.log(work.id, f"An attempt failed. {failure.message} {_next_start(work)}", "warning")
        not_before = timezone.now() + timedelta(seconds=min(600, 10 ** (count - 1)))
        work.row.update(failure_count=count, not_before=not_before)
        states.move(work.id, Status.QUEUED, only_from=Status.RUNNING)


def _next_start(work: AnyWork) -> str:
    if latest := work.checkpoints.filter(kind="checkpoint").order_by(*Checkpoint.NEWEST_FIRST).first():
        return f"The {work.NOUN} will continue from step {latest.step}."
    return f"The {work.NOUN} will start from the beginning."
