"""The retry rule: whether work whose attempt did not succeed is queued again, after how long, and from where."""

from datetime import timedelta

from django.conf import settings
from django.db.models.functions import Coalesce
from django.utils import timezone

from tuneyard.jobs import kinds
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import end_reasons, states
from tuneyard.jobs.lifecycle.end_reasons import EndReason
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, Work
from tuneyard.spec.events import Failure

Status = Work.Status

_MAX_BACKOFF_SECONDS = 600
_MAX_STALL_DOUBLINGS = 6
# Trying again at once cannot help, but the same job can run once the operator has fixed the cluster's settings.
_CLUSTER_FAULTS = ("slurm_refused", "slurm_never_starts", "time_limit_too_short")


def retry_or_fail(attempt: Attempt, failure: Failure | None) -> None:
    """For an attempt that has just ended without succeeding. The caller holds its work's lock."""
    if attempt.end_reason == EndReason.ROUND_ENDED:
        return  # Its sweep says whether it goes on.
    work, worker = attempt.work, attempt.worker.name
    count = work.failure_count + 1
    if failure and failure.retry and attempt.machines > 1 and worker not in failure.message:
        failure = failure.model_copy(update={"message": f"On {worker}: {failure.message}"})
    if _was_interrupted_before_saving(attempt):
        message = f"Something on {worker} stopped the trainer before it saved. Ask its operator what."
        failure = Failure(code="interrupted", message=message, retry=True)
    elif failure is None or attempt.accepted_at is None:
        # An orderly stop, or a worker that never started it: neither counts against the work.
        _requeue(work, f"Stopped on {worker}. {end_reasons.explanation(attempt)}", "info")
        return

    if not failure.retry:
        has_training = work.checkpoints.filter(kind="checkpoint").exists()
        states.fail(work.id, failure, resumable=has_training or failure.code in _CLUSTER_FAULTS)
    elif failure.next_layout or failure.unusable_step:
        # Neither counts, since neither can go on for ever: there is a smallest layout, and an oldest checkpoint.
        _requeue(work, failure.message, "warning")
    elif count >= settings.MAX_FAILURES:
        message = f"{count} attempts in a row failed. The last one: {failure.message}"
        states.fail(work.id, failure.model_copy(update={"message": message}), resumable=True)
    else:
        backoff = timedelta(seconds=min(_MAX_BACKOFF_SECONDS, 10 ** (count - 1)))
        work.row.update(failure_count=count, not_before=timezone.now() + backoff)
        _requeue(work, f"An attempt failed. {failure.message}", "warning")


def _was_interrupted_before_saving(attempt: Attempt) -> bool:
    """This counts as a failure: nobody ordered it, so it could happen at every start."""
    is_interrupted = attempt.end_reason == EndReason.INTERRUPTED
    was_serving = kinds.of(attempt.work).is_service and not attempt.only_prepares
    return is_interrupted and not was_serving and not Checkpoint.objects.filter(attempt=attempt.leading_id).exists()


def _requeue(work: AnyWork, cause: str, level: str) -> None:
    steps = [checkpoint.step for checkpoint in usable_checkpoints(work)]
    next_start = f"continue from {work.STEP_NAME} {max(steps)}" if steps else "start from the beginning"
    events.log(work.id, f"{cause} The {work.called()} will {next_start}.", level)
    states.move(work.id, Status.QUEUED, only_from=Status.RUNNING)


def start_afresh(work: AnyWork) -> None:
    """Queue failed work again because a user asked. Its earlier failures no longer count."""
    trust_checkpoints_again(work)
    states.move(
        work.id, Status.QUEUED, only_from=Status.FAILED, error=None, ended_at=None, failure_count=0, not_before=None
    )


def stall_seconds(work: AnyWork) -> float:
    """Doubled by each stall since the last checkpoint, so that a step that is only slow gets through in the end."""
    stalls = work.attempts.filter(end_reason=EndReason.STALLED)
    if last := work.checkpoints.order_by("created_at").last():
        stalls = stalls.filter(ended_at__gt=last.created_at)
    count = stalls.values(attempt=Coalesce("leader", "id")).distinct().count()
    return settings.STALL_SECONDS * (1 << min(count, _MAX_STALL_DOUBLINGS))


def usable_checkpoints(work: AnyWork) -> list[Checkpoint]:
    """Newest first, without those that an attempt could not load. They are not deleted: the fault may be a worker's."""
    stored = work.checkpoints.filter(kind="checkpoint")
    for attempt in work.attempts.filter(end_reason=EndReason.CHECKPOINT_UNUSABLE):
        step = Failure.model_validate(attempt.failure).unusable_step or 0
        stored = stored.exclude(step=step, attempt__created_at__lt=attempt.created_at)
    return list(stored.order_by(*Checkpoint.NEWEST_FIRST))


def trust_checkpoints_again(work: AnyWork) -> None:
    """When a user resumes, since whatever kept a checkpoint from loading may have been fixed."""
    for attempt in work.attempts.filter(end_reason=EndReason.CHECKPOINT_UNUSABLE):
        attempt.failure = (attempt.failure or {}) | {"unusable_step": None}
        attempt.save(update_fields=["failure"])
