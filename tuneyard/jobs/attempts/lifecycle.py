"""An attempt's life on the server: accepted, reporting under its lease, then finished or lost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import ConflictError, StaleAttemptError
from tuneyard.jobs import kinds
from tuneyard.jobs.attempts import members
from tuneyard.jobs.attempts.leases import new_lease
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import end_reasons, retries, states
from tuneyard.jobs.models import Attempt, Checkpoint, Work, Worker, model_of
from tuneyard.jobs.quotas import usage
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import events as reported
from tuneyard.spec import tasks
from tuneyard.spec.worker import Finish, StopReason

Status = Work.Status
Outcome = Attempt.Outcome


@contextmanager
def live(attempt: Attempt) -> Iterator[Attempt]:
    """The attempt, read again under its work's lock. Raises `StaleAttemptError` if it has ended."""
    with fenced([attempt]) as [current]:
        yield current


@contextmanager
def fenced(attempts: list[Attempt], work_columns: Sequence[str] = ()) -> Iterator[list[Attempt]]:
    """Lock the work of attempts of one kind, and read them again. Every write for an attempt happens inside this.

    One attempt waits for its lock, and raises if it has ended. Of several, any that is locked or has ended is left out.
    """
    model, is_alone = model_of(attempts[0].work_id), len(attempts) == 1
    with transaction.atomic():
        rows = model.objects.select_for_update(skip_locked=not is_alone)
        locked = (rows.only(*work_columns) if work_columns else rows).in_bulk([item.work_id for item in attempts])
        current = list(Attempt.objects.filter(pk__in=[item.pk for item in attempts if item.work_id in locked]))
        if is_alone and not current:
            raise model.DoesNotExist
        for attempt in current:
            setattr(attempt, model.NOUN, locked[attempt.work_id])
            if is_alone:
                require_live(attempt)
        yield [attempt for attempt in current if attempt.ended_at is None]


def require_live(attempt: Attempt) -> None:
    if attempt.ended_at is not None:
        raise StaleAttemptError(f"{attempt.id} has ended ({attempt.outcome}). Stop, and write nothing more.")


def accept(attempt: Attempt) -> Attempt:
    """Safe to repeat, as a worker hears of an attempt from both the broker and its heartbeat."""
    with live(attempt) as attempt:
        if attempt.accepted_at is None:
            attempt.accepted_at, attempt.lease_expires_at = timezone.now(), new_lease()
            if attempt.worker.launcher == "local":
                start(attempt)
            attempt.save()
        return attempt


def start(attempt: Attempt) -> None:
    """It has its devices now. The caller saves it."""
    attempt.started_at = timezone.now()
    if not attempt.only_prepares:
        work = attempt.work
        states.move(work.id, Status.RUNNING, started_at=work.started_at or attempt.started_at)
        if attempt.leader_id is None:
            followers = members.of(attempt).values_list("worker__name", flat=True)[1 : attempt.machines]
            events.log(work.id, f"Running on {', '.join([attempt.worker.name, *followers])}{work.devices_in_words}.")


def finish(attempt: Attempt, finish: Finish) -> None:
    with live(attempt) as attempt:
        needs_result = finish.outcome == "succeeded" and not attempt.only_prepares
        if needs_result and not (_has_result(attempt) or "result" in attempt.stored_parts):
            raise ConflictError("An attempt cannot succeed before it has committed its result.")
        failure = finish.failure
        if finish.outcome == "failed" and failure is None:
            failure = reported.Failure(code="unknown", message="The attempt failed and gave no reason.", retry=True)
        _end(attempt, Outcome(finish.outcome), failure, finish.reason, is_abrupt=finish.is_abrupt)


def ask_to_yield(attempt: Attempt, why: str) -> None:
    """Have it save a checkpoint and give its devices up. An earlier order to pause or cancel stands."""
    with states.locked(attempt.work_id) as work:
        if (asked := members.of(attempt).filter(ended_at=None, order="")).update(order_reason=why):
            states.give_order(asked, "yield")
            events.log(work.id, f"Giving the GPUs up. {why}")


def lose(attempt: Attempt, why: str, *, expired_at: datetime | None = None) -> None:
    """With `expired_at`, only if the lease has not been renewed past that time meanwhile."""
    try:
        with live(attempt) as attempt:
            if expired_at is None or attempt.lease_expires_at < expired_at:
                _end(attempt, Outcome.LOST, reported.Failure(code="attempt_lost", message=why, retry=True))
    except StaleAttemptError:
        return  # It finished first.


def expire_leases(now: datetime) -> None:
    """`now` is a reading of the lease clock."""
    for attempt in Attempt.objects.filter(ended_at=None, lease_expires_at__lt=now).select_related("worker"):
        why = f"{attempt.worker.name} sent nothing for {settings.LEASE_SECONDS:.0f} seconds."
        with transaction.atomic():
            # A frozen server process may hold the lock, with the attempt's reports waiting behind it.
            if states.lock_if_free(attempt.work_id):
                lose(attempt, f"{why} Check that it is running and can reach the server.", expired_at=now)


def _has_result(attempt: Attempt) -> bool:
    return Checkpoint.objects.filter(attempt=attempt.leading_id, kind="result").exists()


def _end(
    attempt: Attempt,
    outcome: Outcome,
    failure: reported.Failure | None,
    stopped_for: StopReason | None = None,
    *,
    is_abrupt: bool = False,
) -> None:
    work, has_result = attempt.work, _has_result(attempt)
    if has_result:
        # The result is whole once it is committed, whatever became of its supervisor afterwards.
        outcome, failure = Outcome.SUCCEEDED, None
    attempt.ended_at, attempt.outcome = timezone.now(), outcome
    attempt.failure = failure and events.storable(failure.model_dump())
    attempt.end_reason = end_reasons.reason_for(attempt, failure, stopped_for)
    attempt.save()
    usage.charge(attempt)
    if outcome == Outcome.SUCCEEDED and attempt.only_prepares:
        # Without this the scheduler would order the download again before the worker's next heartbeat.
        worker = Worker.objects.filter(pk=attempt.worker_id)
        worker.update(model_keys=[*attempt.worker.model_keys, work.model.ref.key])
    if attempt.machines > 1:
        members.tell_the_others(attempt, is_abrupt=is_abrupt)
        everyone = list(members.of(attempt))
        if not all(member.ended_at for member in everyone):
            return
        if not has_result:
            attempt = members.cause_of_end(everyone)
            setattr(attempt, work.NOUN, work)
    _conclude(attempt)


def _conclude(attempt: Attempt) -> None:
    """What becomes of the work, now that no machine runs it."""
    work = attempt.work
    if not attempt.only_prepares:
        send_to_server(tasks.TIDY, work.id)
    kinds.of(work).on_attempt_end(work, attempt)
    if work.has_ended:
        return
    work.row.update(phase="")
    if attempt.outcome != Outcome.SUCCEEDED:
        retries.retry_or_fail(attempt, attempt.failure and reported.Failure.model_validate(attempt.failure))
    elif not attempt.only_prepares:
        kinds.of(work).on_success(work)
