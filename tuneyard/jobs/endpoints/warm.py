"""Keeping a host loaded for each endpoint with `keep_warm`. It follows from the rows alone, so it mends any loss."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from tuneyard.common.errors import UserError
from tuneyard.jobs.interactive import hosts, operations, queueing
from tuneyard.jobs.interactive.queueing import Base
from tuneyard.jobs.interactive.weights import Weights
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Endpoint, EndpointVersion, Host

# A model that cannot be loaded would otherwise spend the team's hours on trying.
PAUSE_AFTER_FAILING = timedelta(minutes=5)
# For replies on the weights that a switch has left. New requests may be waiting for their device meanwhile.
TIME_TO_FINISH = timedelta(minutes=1)
# A request is queued a moment after its endpoint's name was looked up.
_TIME_TO_QUEUE = timedelta(seconds=5)

_HostKey = tuple[str, str]


def base_of(endpoint: Endpoint) -> Base:
    job = endpoint.weights.job
    assert job is not None
    weights_id = Weights(job.model, job, endpoint.weights_id).base_weights_id
    return Base(job.team_id, endpoint.changed_by_id, job.model_id, weights_id, job.region_id, job.storage_id)


def with_bases(endpoints: QuerySet[Endpoint]) -> QuerySet[Endpoint]:
    return endpoints.select_related("weights__job__model").defer("weights__stored_manifest", "weights__job__preflight")


def reconcile(now: datetime) -> None:
    """Every few seconds. It uses only the database."""
    wanted: dict[_HostKey, list[Endpoint]] = defaultdict(list)
    for endpoint in with_bases(Endpoint.objects.filter(keep_warm=True)):
        wanted[endpoint.team_id, base_of(endpoint).key].append(endpoint)
    warm = Host.objects.filter(is_warm=True).values_list("team", "idempotency_key", "pk")
    held = {(team_id, key): host_id for team_id, key, host_id in warm}
    # These first, since a device that they give up may be the only one for the others.
    for key in held.keys() - wanted.keys():
        with states.locked(held[key]) as host:
            assert isinstance(host, Host)
            if not _owes_replies(host, now):
                _set_warm(host, False)
    for key, endpoints in wanted.items():
        why_not = "" if key in held else _warm_up(base_of(endpoints[0]), now)
        if changed := [endpoint.pk for endpoint in endpoints if endpoint.why_not_warm != why_not]:
            Endpoint.objects.filter(pk__in=changed).update(why_not_warm=why_not)


def hold(endpoint_id: str) -> None:
    """At once, since a job could take its device before the next `reconcile`."""
    for endpoint in with_bases(Endpoint.objects.filter(pk=endpoint_id, keep_warm=True)):
        _warm_up(base_of(endpoint), timezone.now())


def replace(team_id: str, key: str) -> None:
    """In the transaction that ends a warm host, so that no scheduling pass finds its device free and unwanted.

    The team needs no lock, since whoever wants a host with this key is waiting for the lock of the one that ends.
    """
    bases = map(base_of, with_bases(Endpoint.objects.filter(team=team_id, keep_warm=True)))
    if (base := next((base for base in bases if base.key == key), None)) and not _recent_failure(base, timezone.now()):
        with suppress(UserError):  # `reconcile` tells the endpoint why.
            _set_warm(queueing.make_host(base), True)


def _owes_replies(host: Host, now: datetime) -> bool:
    """To requests from before a recent switch. Once it is not warm, the endpoint's next host may preempt it."""
    recent = EndpointVersion.objects.filter(endpoint__team=host.team_id, created_at__gt=now - TIME_TO_FINISH)
    if (switched_at := recent.aggregate(at=Max("created_at"))["at"]) is None:
        return False
    return operations.pending(host=host, run=None, created_at__lt=switched_at + _TIME_TO_QUEUE).exists()


def _warm_up(base: Base, now: datetime) -> str:
    """Returns why it cannot be done now, or nothing."""
    try:
        with transaction.atomic():
            if (found := queueing.lock_host(base)) is None and (failure := _recent_failure(base, now)):
                return failure
            _set_warm(Host.objects.get(pk=(found or queueing.make_host(base)).pk), True)
    except UserError as error:
        return error.message
    return ""


def _recent_failure(base: Base, now: datetime) -> str:
    """A lost worker is no fault of the model's, so another host follows it at once."""
    ended = Host.objects.filter(team=base.team_id, model=base.model_id, ended_at__gt=now - PAUSE_AFTER_FAILING)
    last = ended.order_by("ended_at").last()
    if last is None or not last.error:
        return ""
    failures = [attempt.failure for attempt in last.attempts.all() if attempt.failure]
    if len(failures) <= 1 and all(failure["retry"] for failure in failures):
        return ""
    return f"{last.error['message']} It is tried again in a few minutes."


def _set_warm(host: Host, is_warm: bool) -> None:
    if not host.has_ended:
        host.is_warm = is_warm
        hosts.set_priority(host, trains=any(not run.job.has_ended for run in hosts.runs_on(host)))
        operations.wake_supervisor(host, is_warm=is_warm)
