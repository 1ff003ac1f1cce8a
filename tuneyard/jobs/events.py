"""The history of a job or an export: appending to it, and reading it back."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.db import transaction
from django.db.models import F

from tuneyard.jobs.models import Event, kind_of


def storable(value: Any) -> Any:
    """Models write any bytes they like, and PostgreSQL refuses NUL and lone surrogates."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd").encode(errors="replace").decode()
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item) for item in value]
    return value


@transaction.atomic
def record(work_id: str, events: Sequence[Event]) -> None:
    # The update locks the work's row until commit, so numbers become visible in order.
    kind = kind_of(work_id)
    work = kind.objects.filter(pk=work_id)
    work.update(last_event=F("last_event") + len(events))
    first = work.values_list("last_event", flat=True).get() - len(events) + 1
    for number, event in enumerate(events, first):
        event.number, event.data = number, storable(event.data)
        setattr(event, f"{kind.NOUN}_id", work_id)
    Event.objects.bulk_create(events)


def log(work_id: str, message: str, level: str = "info") -> None:
    record(work_id, [Event(type="log", data={"level": level, "message": message})])


def as_dict(event: Event) -> dict[str, Any]:
    return {"number": event.number, "time": event.time.timestamp(), "type": event.type, **event.data}


def as_metrics(event: Event) -> dict[str, Any]:
    return {"step": event.data["step"], "time": event.time.timestamp(), **event.data["metrics"]}


def thin(points: Iterable[dict[str, Any]], group_size: int, key: str) -> list[dict[str, Any]]:
    """Keep each group's lowest and highest point by `key`, so that a long chart still shows its spikes."""
    kept: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
    for point in points:
        low, high = kept.get(point["step"] // group_size, (point, point))
        value = point.get(key, 0)
        kept[point["step"] // group_size] = (
            point if value < low.get(key, 0) else low,
            point if value > high.get(key, 0) else high,
        )
    by_step = {point["step"]: point for pair in kept.values() for point in pair}
    return [by_step[step] for step in sorted(by_step)]
