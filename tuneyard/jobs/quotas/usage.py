"""What teams have used: GPU-hours, from a ledger that outlives jobs, and storage."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, cast

from django.db.models import QuerySet, Sum

from tuneyard.jobs.models import (
    GPU_WORK_MODELS,
    Attempt,
    Charge,
    Dataset,
    GpuWork,
    Reading,
    Tokenization,
    Upload,
    of_gpu_work,
)
from tuneyard.jobs.quotas import tallies


def month_of(now: datetime) -> tuple[date, date]:
    """The first day of this month, and of the next."""
    first = now.astimezone(UTC).date().replace(day=1)
    return first, (first + timedelta(days=31)).replace(day=1)


def by_day(gpus: int, start: datetime, end: datetime) -> Iterator[tuple[date, float]]:
    """The GPU-hours between two moments, on each day in UTC."""
    while start < end:
        day = start.astimezone(UTC).date()
        until = min(end, datetime.combine(day + timedelta(days=1), time(), UTC))
        yield day, gpus * (until - start).total_seconds() / 3600
        start = until


def charge(attempt: Attempt) -> None:
    """Enter an attempt in the ledger, if it has given its devices up. Safe to repeat."""
    # The wait for a lost attempt's lease to run out is not the team's doing.
    last_seen = attempt.reported_at or attempt.started_at if attempt.outcome == Attempt.Outcome.LOST else None
    if end := attempt.devices_released_at or last_seen or attempt.ended_at:
        Charge.objects.bulk_create(_charges(attempt, end), ignore_conflicts=True)


def _charges(attempt: Attempt, end: datetime) -> list[Charge]:
    if attempt.started_at is None or not attempt.devices:
        return []
    work = cast(GpuWork, attempt.work)
    payer = {"team_id": work.team_id, "user_id": work.created_by_id, "gpu_type_id": work.gpu_type_id}
    days = by_day(len(attempt.devices), attempt.started_at, end)
    return [Charge(attempt_id=attempt.id, day=day, gpu_hours=hours, **payer) for day, hours in days]


def holding() -> QuerySet[Attempt]:
    """The attempts that have devices, or have asked a cluster for them."""
    return Attempt.objects.filter(of_gpu_work(isnull=False), ended_at=None, devices_released_at=None).exclude(
        kind="fetch"
    )


@dataclass(frozen=True)
class GpuUse:
    gpus: int
    """Held now."""
    hours: dict[tuple[str, int | None], float]
    """This month, by GPU type and user id."""

    @property
    def total_hours(self) -> float:
        return sum(self.hours.values())


def gpu_use(team_id: str, now: datetime) -> GpuUse:
    first, _ = month_of(now)
    charged = Charge.objects.filter(team_id=team_id, day__gte=first).values_list("gpu_type", "user")
    hours: dict[tuple[str, int | None], float] = defaultdict(float)
    for gpu_type, user_id, total in charged.annotate(total=Sum("gpu_hours")):
        hours[gpu_type, user_id] = total
    live = list(holding().filter(of_gpu_work(team=team_id)).select_related(*(model.NOUN for model in GPU_WORK_MODELS)))
    for attempt in live:
        for item in _charges(attempt, now):
            if item.day >= first:
                hours[item.gpu_type_id, item.user_id] += item.gpu_hours
    return GpuUse(sum(len(attempt.devices) for attempt in live), dict(hours))


@dataclass(frozen=True)
class Stored:
    """Bytes in the regions' own stores."""

    total: int
    largest: dict[str, int]
    """By the id of the job, export, dataset or upload."""


def stored(team_id: str, *, exact: bool = False) -> Stored:
    """Unless `exact`, a long history's checkpoints may be as they were a minute ago."""
    sizes: Counter[str] = Counter()
    for _, rows, owner, storage in _data(team_id):
        counted = rows.filter(**{f"{storage}__bucket__team": None})
        for owner_id, size in counted.values_list(owner).annotate(total=Sum("size")).order_by():
            sizes[owner_id] += size or 0
    saved = tallies.checkpoints(team_id, exact=exact)
    largest = (sizes + Counter(saved["largest"])).most_common(tallies.MOST_LISTED)
    return Stored(sizes.total() + saved["total"], dict(largest))


def stored_by_storage(team_id: str) -> dict[str, Counter[str]]:
    """Bytes by the id of the storage, and then by what they belong to: `job`, `export`, `dataset` or `upload`."""
    saved = tallies.checkpoints(team_id)["by_storage"]
    sizes = defaultdict(Counter, {storage_id: Counter[str](by_kind) for storage_id, by_kind in saved.items()})
    for kind, rows, _, storage in _data(team_id):
        for storage_id, size in rows.values_list(storage).annotate(total=Sum("size")).order_by():
            sizes[storage_id][kind] += size or 0
    return sizes


def _data(team_id: str) -> Iterator[tuple[str, QuerySet[Any], str, str]]:
    """All else that has a size: the kind of its owner, its rows, and their paths to the owner and the storage."""
    completed = Dataset.objects.filter(team=team_id).values("pk")
    parts: list[tuple[str, QuerySet[Any], str, str]] = [
        ("dataset", Dataset.objects.all(), "pk", "storage"),
        ("dataset", Reading.objects.all(), "dataset", "dataset__storage"),
        ("dataset", Tokenization.objects.all(), "reading__dataset", "reading__dataset__storage"),
        ("upload", Upload.objects.exclude(dataset_id__in=completed), "pk", "storage"),
    ]
    for kind, rows, owner, storage in parts:
        yield kind, rows.filter(**{f"{storage}__team": team_id}), owner, storage
