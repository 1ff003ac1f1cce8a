"""A team's usage beside its quota, for the usage page and the API."""

from collections import defaultdict
from datetime import date, datetime
from typing import Literal

from tuneyard.common.schema import Message
from tuneyard.jobs.models import WORK_MODELS, Dataset, Quota, Upload
from tuneyard.jobs.quotas import usage
from tuneyard.platform.models import User


class Allowance(Message):
    used: int | float
    quota: int | float | None
    """Null for no limit."""

    @property
    def is_used_up(self) -> bool:
        return self.quota is not None and self.used >= self.quota


class StoredItem(Message):
    id: str
    kind: Literal["job", "export", "evaluation", "batch", "dataset", "upload"]
    name: str
    size: int


class TeamUsage(Message):
    gpus: Allowance
    """Held now, or asked of a cluster."""
    gpu_hours: Allowance
    """In this calendar month, in UTC."""
    storage_bytes: Allowance
    """In the regions' own stores. A team's own bucket does not count."""
    high_priority: bool
    """Whether the team may use it."""
    renews_on: date
    gpu_hours_by_type: dict[str, float]
    gpu_hours_by_member: dict[str, float]
    largest: list[StoredItem]


def report(team_id: str, now: datetime) -> TeamUsage:
    quota, use, stored = Quota.of(team_id), usage.gpu_use(team_id, now), usage.stored(team_id)
    names = dict(User.objects.filter(pk__in={user_id for _, user_id in use.hours}).values_list("pk", "username"))
    by_type: dict[str, float] = defaultdict(float)
    by_member: dict[str, float] = defaultdict(float)
    for (gpu_type, user_id), hours in use.hours.items():
        by_type[gpu_type] += hours
        by_member[names[user_id] if user_id else "(deleted users)"] += hours
    return TeamUsage(
        gpus=Allowance(used=use.gpus, quota=quota.gpus),
        gpu_hours=Allowance(used=use.total_hours, quota=quota.gpu_hours),
        storage_bytes=Allowance(used=stored.total, quota=quota.storage_bytes),
        high_priority=quota.high_priority,
        renews_on=usage.month_of(now)[1],
        gpu_hours_by_type=_most_first(by_type),
        gpu_hours_by_member=_most_first(by_member),
        largest=_describe(stored.largest),
    )


def _most_first(hours: dict[str, float]) -> dict[str, float]:
    return dict(sorted(hours.items(), key=lambda item: -item[1]))


def _describe(sizes: dict[str, int]) -> list[StoredItem]:
    named = [
        (work.pk, work.called(), work.name) for model in WORK_MODELS for work in model.objects.filter(pk__in=sizes)
    ]
    for kind, model in (("dataset", Dataset), ("upload", Upload)):
        named += [(id, kind, name) for id, name in model.objects.filter(pk__in=sizes).values_list("pk", "name")]
    items = [
        StoredItem.model_validate({"id": id, "kind": kind, "name": name, "size": sizes[id]}) for id, kind, name in named
    ]
    return sorted(items, key=lambda item: -item.size)
