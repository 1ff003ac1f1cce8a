"""Periodic care of hosts that are not running, and removal of expired operations and saves."""

from contextlib import suppress
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q

from tuneyard.common.errors import UserError
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.interactive import hosts, operations, payloads, placement, run_states, saves
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Host, Job, Operation
from tuneyard.jobs.quotas import limits, usage
from tuneyard.spec.events import Failure

RESULT_LIFETIME = timedelta(hours=1)
# An unused host stays in the queue this long, since its client may have been told to try again.
UNWANTED_LIFETIME = timedelta(minutes=1)
_BATCH = 500


def reconcile(now: datetime) -> None:
    """Every few seconds. It uses only the database."""
    stranded = operations.pending(host__status__in=Host.ENDED)
    starting = Host.objects.filter(status__in=[Host.Status.QUEUED, Host.Status.RUNNING], is_loaded=False)
    for host_id in {*starting.values_list("pk", flat=True), *stranded.values_list("host", flat=True)}:
        with states.locked(host_id) as host:
            assert isinstance(host, Host)
            if host.has_ended and not host.attempts.filter(ended_at=None).exists():
                hosts.fail_remaining(host)
            elif not host.has_ended and not host.is_loaded:
                _review(host, now)
    # A host on a draining worker may finish its runs. Once it only answers chats, it must leave.
    only_answers = Q(host__priority=Host.Priority.CHAT) | Q(host__is_warm=True, runs=None)
    lingering = usage.holding().filter(only_answers, worker__draining=True, order="")
    for attempt in lingering.select_related("worker"):
        lifecycle.ask_to_yield(attempt, f"{attempt.worker.name} is being drained.")


def _review(host: Host, now: datetime) -> None:
    """Bring a host that has not loaded its model, and its runs, up to date."""
    # A stream's reader abandons it when it gives up, unless its web process has died.
    overdue = now - timedelta(seconds=settings.CHAT_WAIT_SECONDS) - UNWANTED_LIFETIME
    streams = operations.pending(host=host, details__streamed=True, created_at__lt=overdue)
    operations.refuse(streams, "No GPU came free in time. Send the request again.")
    runs = hosts.runs_on(host)
    for run in runs:
        run_states.close_if_next(run)
        run_states.show_status(run)
    hosts.set_priority(host, trains=any(not run.job.has_ended for run in runs))
    if host.attempts.filter(ended_at=None).exists():
        return
    if host.is_warm or operations.pending(host=host).exists():
        _unblock(host)
    elif now - host.used_at > UNWANTED_LIFETIME:
        states.move(host.id, Host.Status.CANCELLED, only_from=Host.Status.QUEUED)


def _unblock(host: Host) -> None:
    """Fail or move a host that cannot start. Its callers cannot wait for next month's hours, or for a lost worker."""
    try:
        limits.require_hours(host.team_id)
    except UserError as error:
        states.fail(host.id, Failure(code=error.code, message=error.message))
        host.refresh_from_db()
        hosts.fail_remaining(host)
        return
    if (gpu_type := placement.choose_gpu_type_again(host)) != host.gpu_type_id:
        host.row.update(gpu_type=gpu_type)


def clean_up(now: datetime) -> None:
    """Delete old operations and expired saves. `cleanup.periodic` calls this."""
    old = Operation.objects.filter(ended_at__lt=now - RESULT_LIFETIME)
    while ids := list(old.values_list("pk", flat=True)[:_BATCH]):
        with transaction.atomic():
            batch = Operation.objects.filter(pk__in=ids)
            for operation in batch.filter(~Q(outcome__startswith="{")).select_related("storage"):
                payloads.delete(operation, operation.outcome)
            batch.only("pk").delete()
    for job_id in saves.untidy_jobs(now):
        with suppress(Job.DoesNotExist):
            saves.tidy(job_id, now)
