"""Which of the datasets and jobs that wait to be validated may start, so that no team keeps another waiting.

Small and large ones have processes of their own, and a team never has all of either kind. Those that share a dataset
go one after another, so that the later ones find its rows and tokens made.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db import connection
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from tuneyard.jobs.models import Dataset, Generation, Job
from tuneyard.platform import celery

Validating = type[Dataset] | type[Job] | type[Generation]
_MODELS = Dataset, Job, Generation

# Tokenising this much takes seconds.
SMALL_BYTES = 4 * 2**20
_LOCK = int.from_bytes(b"validate")


@dataclass
class Entry:
    model: Validating
    id: str
    team_id: str
    place: tuple[datetime, datetime]
    reason: str
    sizes: dict[str, int | None] = field(default_factory=dict)
    """By dataset. None for one that is yet to be fetched, or whose images are."""

    @property
    def is_large(self) -> bool:
        return None in self.sizes.values() or sum(filter(None, self.sizes.values())) > SMALL_BYTES


def validating(model: Validating) -> QuerySet[Any]:
    return model.objects.filter(status="validating")


def admit(model: Validating, id: str) -> bool:
    """In the transaction that claims the row. If it must wait, it is put in line and told why."""
    # SQLite's transactions come one at a time anyway.
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
    now, row = timezone.now(), validating(model).filter(pk=id, claim="")
    if not (found := _entries(model, row)):
        return False
    if reason := _obstacle(found[0], _running(now)):
        row.filter(in_line_since=None).update(in_line_since=now)
        row.update(waiting_reason=reason)
        return False
    # Time in the queue does not count towards the time that it may wait for a store.
    if since := row.values_list("in_line_since", flat=True).first():
        row.update(validating_since=F("validating_since") + (now - since))
    row.update(in_line_since=None, waiting_reason="")
    # The team goes to the back, however many more it has in line.
    for kind in _MODELS:
        validating(kind).filter(team=found[0].team_id).exclude(in_line_since=None).update(in_line_since=now)
    return True


def next_in_line(now: datetime) -> Iterator[Entry]:
    """Those that can start now. The others' reasons are brought up to date."""
    if not (line := _all(Q(claim="", in_line_since__isnull=False))):
        return
    running, changed = _running(now), defaultdict(list)
    for entry in sorted(line, key=lambda entry: entry.place):
        if not (reason := _obstacle(entry, running)):
            running.append(entry)
            yield entry
        elif reason != entry.reason:
            changed[entry.model, reason].append(entry.id)
    for (model, reason), ids in changed.items():
        for id in ids[:100]:
            validating(model).filter(pk=id).exclude(in_line_since=None).update(waiting_reason=reason)


def _obstacle(entry: Entry, running: list[Entry]) -> str:
    if any(other.sizes.keys() & entry.sizes.keys() for other in running):
        return "Waiting for another check of the same data, so that nothing is read or tokenised twice."
    size, processes = ("large", celery.LARGE_PROCESSES) if entry.is_large else ("small", celery.SMALL_PROCESSES)
    teams = [other.team_id for other in running if other.is_large == entry.is_large]
    if teams.count(entry.team_id) >= max(1, processes - 1):
        return f"Waiting for your team's other {size} datasets and jobs to be checked."
    if len(teams) >= processes:
        return f"Waiting for your team's turn. The server is checking other {size} datasets and jobs."
    return ""


def _running(now: datetime) -> list[Entry]:
    return _all(~Q(claim="") & Q(claim_due_at__gt=now))


def _all(condition: Q) -> list[Entry]:
    return [entry for model in _MODELS for entry in _entries(model, validating(model).filter(condition))]


def _entries(model: Validating, rows: QuerySet[Any]) -> list[Entry]:
    listed = rows.values_list("pk", "team", "in_line_since", "created_at", "waiting_reason")
    entries = {id: Entry(model, id, team, (since or made, made), reason) for id, team, since, made, reason in listed}
    if not entries:
        return []
    sizes = rows.values_list("pk", *(model.DATASET_PATH + name for name in ("id", "size", "reading__size", "options")))
    for id, dataset_id, file_size, rows_size, options in sizes:
        if id in entries and (options or {}).get("fetch_images"):
            entries[id].sizes[dataset_id] = None
        elif id in entries:
            # A compressed file's rows are larger than it is.
            entries[id].sizes[dataset_id] = file_size and max(file_size, rows_size or 0)
    return list(entries.values())
