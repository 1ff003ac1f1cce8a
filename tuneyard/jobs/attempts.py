"""An attempt's life on the server: accepted, reporting under its lease, then finished or lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

from tuneyard.jobs import events, states
from tuneyard.jobs.models import Attempt, Event, Job, Worker
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import events as reported
from tuneyard.spec import tasks
from tuneyard.spec.errors import ConflictError, StaleAttemptError
from tuneyard.spec.worker import Finish, Report, ReportReply

Status = Job.Status
Outcome = Attempt.Outcome

# The weight of the newest step in the running mean behind "time left".
_PACE_SMOOTHING = 0.2


def new_lease() -> datetime:
    return timezone.now() + timedelta(seconds=settings.LEASE_SECONDS)


@contextmanager
def live(attempt: Attempt) -> Iterator[Attempt]:
    """The attempt, read again under its job's lock. Every write on an attempt's behalf happens inside this."""
    with states.locked(attempt.job_id) as job:
        current = Attempt.objects.get(pk=attempt.pk)
        require_live(current)
        current.job = job
        yield current


def require_live(attempt: Attempt) -> None:
    if attempt.ended_at is not None:
        raise StaleAttemptError(f"{attempt.id} has ended ({attempt.outcome}). Stop, and write nothing more.")


def accept(attempt: Attempt) -> Attempt:
    """Safe to repeat: the broker and the heartbeat both deliver an assignment."""
    with live(attempt) as attempt:
        if attempt.accepted_at is None:
            attempt.accepted_at, attempt.lease_expires_at = timezone.now(), new_lease()
            attempt.save()
            if attempt.kind == "train":
                states.move(attempt.job_id, Status.RUNNING, started_at=attempt.job.started_at or attempt.accepted_at)
                job = attempt.job
                events.log(job.id, f"Running on {attempt.worker.name} with {job.gpus} × {job.gpu_type_id}.")
        return attempt


def report(attempt: Attempt, report: Report) -> ReportReply:
    with live(attempt) as attempt:
        attempt.reported_at, attempt.lease_expires_at = timezone.now(), new_lease()
        if report.devices_released:
            attempt.devices_released_at = attempt.devices_released_at or attempt.reported_at
        # A report whose answer was lost is sent again.
        if fresh := [event for event in report.events if event.number > attempt.last_event]:
            attempt.last_event = fresh[-1].number
            if not attempt.job.has_ended:
                _apply(attempt.job, fresh)
        attempt.save()
        return ReportReply.model_validate({"order": attempt.order or None})


def _apply(job: Job, received: list[reported.Event]) -> None:
    rows: list[Event] = []
    for event in received:
        body = event.body
        data = events.storable(body.model_dump(exclude={"type"}))
        match body:
            case reported.Phase():
                job.phase = body.phase
            case reported.Plan():
                job.step, job.total_steps = body.first_step - 1, body.total_steps
                # The steps after the checkpoint are about to be run again, and a chart shows each step once.
                job.events.filter(type="step", data__step__gte=body.first_step).delete()
            case reported.Step():
                job.step, job.latest_metrics = body.step, data["metrics"]
                if seconds := body.metrics.get("seconds"):
                    pace = job.seconds_per_step or seconds
                    job.seconds_per_step = pace + _PACE_SMOOTHING * (seconds - pace)
            case reported.Evaluated():
                job.evaluation = data
            case reported.TrackerStarted() if body.url and body.url.startswith(("https://", "http://")):
                job.tracker_url = body.url[:1000]
            case reported.CheckpointSaved() | reported.Ended():
                continue  # Neither counts until the supervisor has committed or finished.
        rows.append(Event(type=body.type, time=datetime.fromtimestamp(event.time, UTC), data=data))
    fields = ["phase", "step", "total_steps", "latest_metrics", "seconds_per_step", "evaluation", "tracker_url"]
    job.save(update_fields=fields)
    events.record(job.id, rows)


def finish(attempt: Attempt, finish: Finish) -> None:
    with live(attempt) as attempt:
        trained = finish.outcome == "succeeded" and attempt.kind == "train"
        if trained and not attempt.checkpoints.filter(kind="result").exists():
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
    job = attempt.job
    if attempt.checkpoints.filter(kind="result").exists():
        # The result is whole once it is committed, whatever became of its supervisor afterwards.
        outcome, failure = Outcome.SUCCEEDED, None
    attempt.ended_at, attempt.outcome = timezone.now(), outcome
    attempt.failure = failure and events.storable(failure.model_dump())
    attempt.save()
    if attempt.kind == "train":
        send_to_server(tasks.TIDY_JOB, job.id)
    if job.has_ended:
        return
    Job.objects.filter(pk=job.pk).update(phase="")

    if outcome == Outcome.SUCCEEDED and attempt.kind == "train":
        states.move(job.id, Status.SUCCEEDED)
    elif outcome == Outcome.SUCCEEDED:
        # Without this the scheduler would order the download again before the worker's next heartbeat.
        worker = Worker.objects.filter(pk=attempt.worker_id)
        worker.update(model_keys=[*attempt.worker.model_keys, job.model.ref.key])
    elif failure is None or attempt.accepted_at is None:
        # An orderly stop, or a worker that never started it: neither counts against the job.
        events.log(job.id, f"Stopped on {attempt.worker.name}. {_next_start(job)}")
        states.move(job.id, Status.QUEUED, only_from=Status.RUNNING)
    else:
        _retry_or_fail(job, failure)


def _retry_or_fail(job: Job, failure: reported.Failure) -> None:
    count = job.failure_count + 1
    if not failure.retry:
        states.fail(job.id, failure)
    elif count >= settings.MAX_FAILURES:
        message = f"{count} attempts in a row failed. The last one: {failure.message}"
        states.fail(job.id, failure.model_copy(update={"message": message}))
    else:
        events.log(job.id, f"An attempt failed. {failure.message} {_next_start(job)}", "warning")
        not_before = timezone.now() + timedelta(seconds=min(600, 10 ** (count - 1)))
        Job.objects.filter(pk=job.pk).update(failure_count=count, not_before=not_before)
        states.move(job.id, Status.QUEUED, only_from=Status.RUNNING)


def _next_start(job: Job) -> str:
    latest = job.checkpoints.filter(kind="checkpoint").order_by("created_at").last()
    return f"The job will continue from step {latest.step}." if latest else "The job will start from the beginning."
