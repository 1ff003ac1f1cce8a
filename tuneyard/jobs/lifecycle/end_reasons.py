"""Why an attempt ended, as it is stored and as it is told to the job's owner."""

from enum import StrEnum

from tuneyard.jobs.models import AnyWork, Attempt
from tuneyard.spec.events import Failure
from tuneyard.spec.worker import StopReason


class EndReason(StrEnum):
    FINISHED = "finished"
    PAUSED = "paused"
    ROUND_ENDED = "round_ended"
    CANCELLED = "cancelled"
    YIELDED = "yielded"
    WORKER_STOPPED = "worker_stopped"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    IDLE = "idle"
    INTERRUPTED = "interrupted"
    NOT_ACCEPTED = "not_accepted"
    LOST = "lost"
    MEMBER_LOST = "member_lost"
    STALLED = "stalled"
    CHECKPOINT_UNUSABLE = "checkpoint_unusable"
    FAILED = "failed"


BY_ORDER = {
    "pause": EndReason.PAUSED,
    "cancel": EndReason.CANCELLED,
    "yield": EndReason.YIELDED,
    "abandon": EndReason.MEMBER_LOST,
}
_EXPLANATIONS: dict[str, str] = {
    EndReason.FINISHED: "It finished.",
    EndReason.PAUSED: "It was paused.",
    EndReason.ROUND_ENDED: "It reached the end of a round of its sweep.",
    EndReason.CANCELLED: "It was cancelled.",
    EndReason.WORKER_STOPPED: "Its worker was stopped, and handed it back.",
    EndReason.TIME_LIMIT: "It was handed back before Slurm's time limit.",
    EndReason.PREEMPTED: "Slurm took its allocation back.",
    EndReason.MEMBER_LOST: "Another of its machines failed.",
    EndReason.IDLE: "It had nothing left to do.",
    EndReason.INTERRUPTED: "Something on its machine asked the trainer to stop.",
}


def reason_for(attempt: Attempt, failure: Failure | None, stopped_for: StopReason | None) -> EndReason:
    """Call this once the attempt's outcome is set."""
    if attempt.outcome == Attempt.Outcome.SUCCEEDED:
        return EndReason.FINISHED
    if attempt.outcome == Attempt.Outcome.LOST:
        return EndReason.LOST if attempt.accepted_at else EndReason.NOT_ACCEPTED
    if failure:
        is_named = failure.code in (EndReason.STALLED, EndReason.CHECKPOINT_UNUSABLE, EndReason.MEMBER_LOST)
        return EndReason(failure.code) if is_named else EndReason.FAILED
    return BY_ORDER.get(attempt.order) or EndReason(stopped_for or EndReason.INTERRUPTED)


def explanation(attempt: Attempt) -> str | None:
    if attempt.failure:
        return attempt.failure["message"]
    if attempt.end_reason == EndReason.YIELDED:
        return f"It yielded its GPUs. {attempt.order_reason}"
    return _EXPLANATIONS.get(attempt.end_reason)


def history(work: AnyWork) -> list[tuple[Attempt, str | None]]:
    """Each attempt with its explanation, oldest first."""
    attempts = work.attempts.select_related("worker").order_by("created_at")
    return [(attempt, explanation(attempt)) for attempt in attempts]
