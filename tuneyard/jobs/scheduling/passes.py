"""One scheduling pass: read the queue and the fleet, plan, and write what has changed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from typing import Any, cast

from django.db import connection, transaction
from django.db.models import F
from pydantic import TypeAdapter

from tuneyard.jobs import kinds
from tuneyard.jobs.attempts import leases, lifecycle
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import (
    Attempt,
    Event,
    GpuWork,
    Queue,
    Quota,
    Work,
    by_model,
    model_of,
    of_gpu_work,
)
from tuneyard.jobs.quotas import usage
from tuneyard.jobs.scheduling import snapshot
from tuneyard.jobs.scheduling.entries import Plan, Reservation, Start, Wait, Yield
from tuneyard.jobs.scheduling.plan import plan
from tuneyard.platform.batching import update_rows
from tuneyard.platform.celery import send_to_worker
from tuneyard.spec import tasks

# A pass stays short however much has changed. What is left is written by the next ones, from the queue's front.
MAX_STARTS = 50
MAX_NEW_REASONS = 50
_LONG_QUEUE, _LONG_QUEUE_RENUMBERED_EVERY = 1000, timedelta(seconds=5)

_RESERVATIONS = TypeAdapter(dict[str, Reservation])


def schedule(now: datetime) -> None:
    if _anything_to_decide():
        with _collector_paused():
            _decide(now)


def _decide(now: datetime) -> None:
    queue, _ = Queue.objects.get_or_create(pk=1)
    reservations = _RESERVATIONS.validate_python(queue.reservations)
    seen = snapshot.read(reservations, now)
    planned = plan(seen.queue, seen.fleet, seen.usage, now)
    if _write(queue, planned, reservations, seen.reasons, now):
        for order in planned.yields:
            _ask_to_yield(order)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection. A pass frees nothing until it ends, and collecting took a fifth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _anything_to_decide() -> bool:
    with connection.cursor() as cursor:
        cursor.execute(*_anything_to_decide_sql())
        return cursor.fetchone() is not None


@cache
def _anything_to_decide_sql() -> tuple[str, Any]:
    """Built once. Most passes find nothing, and building their queries took 3% of a core from a CPU trainer."""
    first, *others = (kind.rows().filter(status=Work.Status.QUEUED).values("pk") for kind in kinds.scheduled())
    limited = Quota.objects.exclude(gpu_hours=None).values("team")
    holding = usage.holding().filter(of_gpu_work(team__in=limited)).values("pk")
    return first.union(*others, holding, all=True)[:1].query.sql_with_params()


def _write(
    queue: Queue, planned: Plan, reservations: dict[str, Reservation], reasons: dict[str, str], now: datetime
) -> bool:
    """False, with nothing written, if another scheduler has acted since this one read."""
    starts = [item for item in planned.decisions if isinstance(item, Start)]
    waits = [item for item in planned.decisions if isinstance(item, Wait) and item.reason]
    waits = [item for item in waits if item.reason != reasons[item.work_id]][:MAX_NEW_REASONS]
    changes: dict[str, Any] = {}
    is_due = not queue.placed_at or now - queue.placed_at >= _LONG_QUEUE_RENUMBERED_EVERY
    if planned.places != queue.places and (is_due or len(planned.places) < _LONG_QUEUE):
        changes = {"places": planned.places, "placed_at": now}
    if not (starts or waits or changes or planned.yields or planned.reservations != reservations):
        return True
    with transaction.atomic():
        row = Queue.objects.filter(pk=queue.pk)
        if not row.filter(version=queue.version).update(version=F("version") + 1, **changes):
            return False
        last_events = _lock_queued([item.work_id for item in starts[:MAX_STARTS]] + [item.work_id for item in waits])
        started = _start([item for item in starts[:MAX_STARTS] if item.work_id in last_events])
        _explain([*started, *(item for item in waits if item.work_id in last_events)], last_events)
        put_off = {item.work_id for item in starts} - {item.work_id for item in started}
        if (
            kept := {id: reservations[id] for id in put_off & reservations.keys()} | planned.reservations
        ) != reservations:
            row.update(reservations=_RESERVATIONS.dump_python(kept, mode="json"))
    return True


def _lock_queued(work_ids: list[str]) -> dict[str, int]:
    """The last event's number, for each that is still queued. One that someone is changing waits for the next pass."""
    last_events: dict[str, int] = {}
    for kind, ids in by_model(work_ids).items():
        queued = kind.objects.filter(pk__in=ids, status=Work.Status.QUEUED).select_for_update(skip_locked=True)
        last_events.update(queued.values_list("pk", "last_event"))
    return last_events


def _start(starts: list[Start]) -> list[Start]:
    """Leaves out those whose worker was drained or revoked since the plan was made."""
    if not starts:
        return []
    places = {item.work_id: [(item.worker_id, item.devices), *item.followers] for item in starts}
    wanted = {worker_id for members in places.values() for worker_id, _ in members}
    workers = registry.known_workers().filter(pk__in=wanted, draining=False)
    taking_work = set(
        workers.select_for_update(skip_locked=True, no_key=True, of=["self"]).values_list("pk", flat=True)
    )
    starts = [item for item in starts if all(worker_id in taking_work for worker_id, _ in places[item.work_id])]
    lease = leases.new_lease()
    created = Attempt.objects.bulk_create(row for item in starts for row in _rows(item, places[item.work_id], lease))
    for attempt in created:
        send_to_worker(attempt.worker_id, tasks.ACCEPT_ATTEMPT, attempt.id)
    return starts


def _rows(start: Start, members: list[tuple[str, list[int]]], lease: datetime) -> list[Attempt]:
    shared = {"kind": start.kind, "lease_expires_at": lease, "machines": len(members), **_owner(start)}
    leader, *followers = (
        Attempt(worker_id=worker_id, devices=devices, machine=machine, **shared)
        for machine, (worker_id, devices) in enumerate(members)
    )
    for follower in followers:
        follower.leader_id = leader.id
    return [leader, *followers]


def _owner(decision: Start | Wait) -> dict[str, str]:
    return {f"{model_of(decision.work_id).NOUN}_id": decision.work_id}


def _told(decision: Start | Wait) -> dict[str, Any]:
    is_blocked = isinstance(decision, Wait) and decision.is_blocked
    return {"reason": decision.reason} | ({"blocked": True} if is_blocked else {})


def _explain(decisions: list[Start | Wait], last_events: dict[str, int]) -> None:
    """`states.explain_wait`, for many at once."""
    changes = {
        item.work_id: {"waiting_reason": item.reason, "last_event": last_events[item.work_id] + 1} for item in decisions
    }
    for kind, ids in by_model(changes).items():
        update_rows(kind, {id: changes[id] for id in ids})
    Event.objects.bulk_create(
        Event(type="waiting", number=last_events[item.work_id] + 1, data=_told(item), **_owner(item))
        for item in decisions
    )


def _ask_to_yield(order: Yield) -> None:
    if attempt := Attempt.objects.filter(pk=order.running.attempt_id, ended_at=None).first():
        with states.locked(attempt.work_id) as work:
            # A host that only answered chats may have been given a training run meanwhile.
            if cast(GpuWork, work).priority == order.running.priority:
                lifecycle.ask_to_yield(attempt, order.reason)
