"""Reading the queue, the fleet and the teams' usage, in a fixed number of queries and with no model instances."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from math import inf
from typing import Any

from django.db.models import Sum, TextField
from django.db.models.functions import Cast

from tuneyard.jobs import kinds
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.models import (
    GPU_WORK_MODELS,
    WORK_MODELS,
    Attempt,
    Charge,
    ModelVersion,
    Quota,
    Work,
)
from tuneyard.jobs.quotas import limits, usage
from tuneyard.jobs.scheduling.entries import CHAT, Machine, QueuedExport, QueuedJob, Reservation, Running, Usage
from tuneyard.spec.members import MEMBER_LOST

# For the order, an hour counts half as much after this many days, and not at all after the second number.
HALF_LIFE_DAYS, RECENT_DAYS = 3, 28

_QUEUED = Work.Status.QUEUED


@dataclass
class Snapshot:
    queue: list[QueuedJob | QueuedExport]
    fleet: list[Machine]
    usage: dict[str, Usage]
    reasons: dict[str, str]
    """By work id, what it says that it is waiting for."""


@dataclass
class _Live:
    """What the live attempts amount to."""

    running: list[Running] = field(default_factory=list)
    started: list[tuple[Running, datetime]] = field(default_factory=list)
    work_ids: set[str] = field(default_factory=set)
    downloading_to: dict[str, str] = field(default_factory=dict)
    held: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    exporting: set[str] = field(default_factory=set)


def read(reservations: dict[str, Reservation], now: datetime) -> Snapshot:
    # An attempt that ends between these two reads is then missed for one pass, which is better than counted twice.
    hours = _charged_hours(now)
    live = _live_attempts(now)
    queue, reasons = _queue(live, reservations)
    return Snapshot(queue, _machines(live) if queue else [], _usage(hours, live, now), reasons)


def _live_attempts(now: datetime) -> _Live:
    live, attempts = _Live(), Attempt.objects.filter(ended_at=None)
    yielded = set(
        Attempt.objects.filter(order="yield", job__status__in=[_QUEUED, Work.Status.RUNNING])
        .exclude(ended_at=None)
        .values_list("job", flat=True)
    )
    own = ("id", "kind", "worker", "worker__launcher", "devices", "order", "started_at", "devices_released_at")
    rows: list[tuple[Any, ...]] = []
    for work in kinds.scheduled():
        noun = work.model.NOUN
        if work.model in GPU_WORK_MODELS:
            of_work = [f"{noun}__{name}" for name in ("team", "gpu_type", "priority", "preemptible")]
            rows += attempts.exclude(**{noun: None}).values_list(noun, *own, *of_work, work.seconds_left(f"{noun}__"))
        else:
            for work_id, worker_id in attempts.exclude(**{noun: None}).values_list(noun, "worker"):
                live.work_ids.add(work_id)
                live.exporting.add(worker_id)
    for row in rows:
        work_id, id, kind, worker_id, launcher, devices, order, started_at, released_at = row[:9]
        if kind == "fetch":
            live.downloading_to[work_id] = worker_id
            continue
        live.work_ids.add(work_id)
        if released_at:
            continue
        team, gpu_type, priority, preemptible, seconds_left = row[9:]
        running = Running(id, team, worker_id, gpu_type, len(devices), priority, is_leaving=bool(order))
        running.preemptible = (preemptible or priority == CHAT) and launcher == "local"
        running.has_yielded = work_id in yielded
        if started_at:
            running.seconds_run = (now - started_at).total_seconds()
            running.seconds_left = inf if seconds_left is None else max(0, seconds_left)
            live.started.append((running, started_at))
        live.running.append(running)
        live.held[worker_id].update(devices)
    return live


def _queue(live: _Live, reservations: dict[str, Reservation]) -> tuple[list[QueuedJob | QueuedExport], dict[str, str]]:
    # As text, which sorts the same. Django parses PostgreSQL's times in Python, and these are only sorted.
    shared = (Cast("created_at", TextField()), "id", "waiting_reason", "model", "not_before", "region")
    queued = {
        kind: list(kind.rows().filter(status=_QUEUED).values_list(*shared, *kind.queue_columns()))
        for kind in kinds.scheduled()
    }
    rows = [row for some in queued.values() for row in some]
    models = {version.pk: version.ref for version in ModelVersion.objects.filter(pk__in={row[3] for row in rows})}

    entries: dict[str, QueuedJob | QueuedExport] = {}
    for kind, some in queued.items():
        for _, id, _, model, not_before, region, *own in some:
            entry = entries[id] = kind.queue_entry(id, region, models[model], not_before, own)
            if isinstance(entry, QueuedJob):
                entry.reservation, entry.downloading_to = reservations.get(id), live.downloading_to.get(id, "")
    if entries:
        _add_history(entries)
    oldest_first = sorted(row[:3] for row in rows if row[1] not in live.work_ids)
    return [entries[id] for _, id, _ in oldest_first], {id: reason for _, id, reason in oldest_first}


def _add_history(entries: dict[str, QueuedJob | QueuedExport]) -> None:
    # One query for each kind, since an OR across them would read every attempt that there has ever been.
    for kind in WORK_MODELS:
        past = Attempt.objects.filter(**{f"{kind.NOUN}__status": _QUEUED}).order_by("created_at")
        for work_id, worker_id, attempt_kind, outcome, order, end_reason in past.values_list(
            kind.NOUN, "worker", "kind", "outcome", "order", "end_reason"
        ):
            if (entry := entries.get(work_id)) is None:
                continue
            if outcome == Attempt.Outcome.FAILED and end_reason != MEMBER_LOST:
                entry.failed_on = {*entry.failed_on, worker_id}
            if isinstance(entry, QueuedJob) and attempt_kind != "fetch" and not entry.is_service:
                entry.last_ran_on = worker_id
                entry.has_yielded |= order == "yield"


def _machines(live: _Live) -> list[Machine]:
    machines = []
    columns = ("id", "name", "region", "devices", "model_keys", "ram_gib", "free_ram_gib", "launcher", "draining")
    for row in registry.online_workers().order_by("name").values_list(*columns, "has_llama_cpp", "network"):
        id, name, region, devices, model_keys, ram_gib, free_ram_gib, launcher, draining, has_llama_cpp, network = row
        for gpu_type, alike in registry.by_type(devices).items():
            free = [device["index"] for device in alike if registry.is_free(device, live.held[id])]
            machine = Machine(id, name, region, gpu_type, registry.most_for_one_attempt(alike), free, set(model_keys))
            machine.ram_gib, machine.free_ram_gib, machine.is_exporting = ram_gib, free_ram_gib, id in live.exporting
            machine.is_cluster, machine.is_draining = launcher == "slurm", draining
            machine.has_llama_cpp, machine.network = has_llama_cpp, network
            machine.cluster_nodes, machine.cluster_gpus = alike[0].get("nodes", 1), len(alike)
            machines.append(machine)
    return machines


def _charged_hours(now: datetime) -> dict[tuple[str, date], float]:
    since = min(usage.month_of(now)[0], now.astimezone(UTC).date() - timedelta(days=RECENT_DAYS))
    charged = Charge.objects.filter(day__gte=since).values_list("team", "day").annotate(hours=Sum("gpu_hours"))
    return defaultdict(float, {(team, day): hours for team, day, hours in charged})


def _usage(hours: dict[tuple[str, date], float], live: _Live, now: datetime) -> dict[str, Usage]:
    teams: dict[str, Usage] = defaultdict(Usage)
    for running in live.running:
        teams[running.team].running.append(running)
    for running, started_at in live.started:
        for day, used in usage.by_day(running.gpus, started_at, now):
            hours[running.team, day] += used
    today, (first, renews_on) = now.astimezone(UTC).date(), usage.month_of(now)
    this_month: dict[str, float] = defaultdict(float)
    for (team, day), used in hours.items():
        if (age := (today - day).days) <= RECENT_DAYS:
            teams[team].recent_hours += used * 0.5 ** (age / HALF_LIFE_DAYS)
        if day >= first:
            this_month[team] += used
    for team, gpus, gpu_hours in Quota.objects.values_list("team", "gpus", "gpu_hours"):
        teams[team].most_gpus = gpus
        if gpu_hours is not None and this_month[team] >= gpu_hours:
            teams[team].out_of_hours = limits.hours_used_up(gpu_hours, renews_on)
    return dict(teams)
