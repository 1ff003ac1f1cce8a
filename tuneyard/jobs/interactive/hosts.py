"""What a host's attempts, and its end, do to the runs and operations on it. All under the host's lock."""

from tuneyard.jobs.history import events, machine_samples
from tuneyard.jobs.interactive import operations, run_states
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Attempt, Event, Host, Operation, Run
from tuneyard.spec import events as reported

Status = Host.Status


def runs_on(host: Host) -> list[Run]:
    """Lock and return the runs that the host has loaded, or that wait for it."""
    held = Run.objects.filter(attempt__host=host).values_list("pk", flat=True)
    waiting = operations.pending(host=host, run__isnull=False).values_list("run", flat=True)
    return [run for job_id in sorted({*held, *waiting}) if (run := run_states.lock(job_id))]


def set_priority(host: Host, *, trains: bool) -> None:
    gives_way = not (trains or host.is_warm)
    priority = Host.Priority.CHAT if gives_way else Host.Priority.NORMAL
    if host.priority != priority:
        host.priority, host.preemptible = priority, gives_way
        host.save(update_fields=["priority", "preemptible"])


def apply_events(host: Host, received: list[reported.Event]) -> None:
    logs = [event.body for event in received if isinstance(event.body, reported.Log)]
    if phases := [event.body.phase for event in received if isinstance(event.body, reported.Phase)]:
        host.row.update(phase=phases[-1])
    # No page shows a host's own history, so its runs get the log lines, and its loaded runs the machine samples.
    for work_id in [host.id, *(run.job_id for run in runs_on(host))] if logs else []:
        events.record(work_id, [Event(type="log", data=log.model_dump(exclude={"type"})) for log in logs])
    if samples := [event for event in received if isinstance(event.body, reported.Machine)]:
        machine_samples.record({run.job_id: samples for run in runs_on(host) if run.attempt_id})


def attempt_ended(host: Host, attempt: Attempt) -> None:
    """Unless this ends the host, the retry rule then queues it again, like any other work."""
    failure = reported.Failure.model_validate(attempt.failure) if attempt.failure else None
    if failure and (host.is_loaded or not failure.retry):
        lost = f"The model's host on {attempt.worker.name} was lost."
        cause = lost if host.is_loaded else f"{host.model.name} could not be loaded."
        states.fail(host.id, failure.model_copy(update={"message": f"{cause} {failure.message}"}))
    elif not host.has_ended and not attempt.only_prepares:
        _requeue_operations(host, attempt)
        if not operations.pending(host=host).exists():
            states.move(host.id, Status.SUCCEEDED)
    host.refresh_from_db()
    if host.has_ended:
        fail_remaining(host)


def _requeue_operations(host: Host, attempt: Attempt) -> None:
    """After an orderly stop, requeue the delivered operations that the next host can safely repeat."""
    delivered = operations.pending(host=host, delivery__isnull=False)
    operations.refuse(delivered.filter(kind=Operation.Kind.SAMPLE, version__gt=0), _why_cut_short(attempt))
    operations.refuse(delivered.filter(kind__in=[Operation.Kind.PARK, Operation.Kind.RESTORE]), "Its host stopped.")
    delivered.update(delivery=None)
    runs = runs_on(host)
    for run in runs:
        if run.is_paused:
            operations.pending(run=run).update(host=None)
        if run.attempt_id and run.is_unsaved:
            run_states.fail_calls(run, f"{attempt.worker.name} had to stop before the run was saved.")
        elif run.attempt_id:
            run_states.leave(run)
    set_priority(host, trains=operations.pending(host=host, run__isnull=False).exists())


def _why_cut_short(attempt: Attempt) -> str:
    why = f"its worker, {attempt.worker.name}, was stopped."
    if attempt.order == "yield":
        why = f"chats give way, and its GPU was wanted back. {attempt.order_reason}"
    return f"The reply was cut short, because {why} Send the request again."


def fail_remaining(host: Host) -> None:
    """Fail the runs and the operations that are left on a host that has ended."""
    cause = host.error["message"] if host.error else "The model's host was stopped."
    for run in runs_on(host):
        run_states.fail_calls(run, cause)
    operations.refuse(operations.pending(host=host), cause)
