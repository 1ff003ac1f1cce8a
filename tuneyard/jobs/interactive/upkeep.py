"""What no request and no supervisor prompts: hosts that are not running, and whatever has expired."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q

from tuneyard.jobs import states
from tuneyard.jobs.interactive import hosts, operations, payloads, run_states, saves
from tuneyard.jobs.models import Checkpoint, Host, Operation

RESULT_LIFETIME = timedelta(hours=1)
# For a client that was told to try again.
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
                hosts.vacate(host)
            elif not host.has_ended and not host.is_loaded:
                _review(host, now)


def _review(host: Host, now: datetime) -> None:
    # A stream's reader abandons it when it gives up, unless its web process has died.
    overdue = now - timedelta(seconds=settings.CHAT_WAIT_SECONDS) - UNWANTED_LIFETIME
    streams = operations.pending(host=host, details__streamed=True, created_at__lt=overdue)
    operations.refuse(streams, "No GPU came free in time. Send the request again.")
    runs = hosts.runs_on(host)
    for run in runs:
        run_states.show_status(run)
    hosts.rank(host, trains=bool(runs))
    is_unwanted = now - host.used_at > UNWANTED_LIFETIME and not operations.pending(host=host).exists()
    if is_unwanted and not host.attempts.filter(ended_at=None).exists():
        states.move(host.id, Host.Status.CANCELLED, only_from=Host.Status.QUEUED)


def clean_up(now: datetime) -> None:
    """Every few minutes."""
    old = Operation.objects.filter(ended_at__lt=now - RESULT_LIFETIME)
    while ids := list(old.values_list("pk", flat=True)[:_BATCH]):
        with transaction.atomic():
            batch = Operation.objects.filter(pk__in=ids)
            for operation in batch.filter(~Q(outcome__startswith="{")).select_related("storage"):
                payloads.discard(operation, operation.outcome)
            batch.only("pk").delete()
    for job_id in set(Checkpoint.objects.filter(expires_at__lte=now).values_list("job", flat=True)):
        saves.tidy(job_id, now)
