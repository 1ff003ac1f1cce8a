"""Finding a team's jobs, and paging through them, in a time that does not grow with their number."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from django.db.models import Q, QuerySet
from django.db.models.fields.json import KT
from django.db.models.lookups import Exact
from pydantic import Field

from tuneyard.common.schema import Message
from tuneyard.jobs.history import search
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Job, ModelVersion
from tuneyard.platform.models import Team, User
from tuneyard.spec.methods import Method
from tuneyard.spec.statuses import JobStatus
from tuneyard.spec.verdict import Verdict

NEWEST_FIRST = ("-created_at", "-id")
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


class JobFilter(Message):
    q: str | None = Field(None, max_length=200)
    """Words in any order and case, each a part of the job's name or of its model's, or the start of its id."""
    status: JobStatus | None = None
    method: Literal[Method, "interactive"] | None = None
    verdict: Verdict | None = None
    model: str | None = None
    """The model's whole name."""
    user: str | None = None
    """The username of whoever submitted it."""


@dataclass(frozen=True)
class Page:
    rows: list[Job]
    older: str
    """The `before` of the next page. Empty on the last."""
    newer: str
    """The `after` of the page before. Empty on the first."""


def matching(team: Team, wanted: JobFilter) -> QuerySet[Job]:
    """Models and users are looked up first: only with their keys can the database pick the right index."""
    jobs = team.jobs.filter(Job.LISTED).order_by(*NEWEST_FIRST)
    for word in search.words(storable(wanted.q or "")):
        models = list(ModelVersion.objects.filter(search.contains("name", word)).values_list("pk", flat=True))
        jobs = jobs.filter(search.name_or_id(word, "job") | Q(model__in=models))
    if wanted.status:
        jobs = jobs.filter(status=wanted.status)
    if wanted.method:
        jobs = jobs.filter(method=wanted.method)
    if wanted.verdict:
        jobs = jobs.filter(Exact(KT("evaluation__verdict"), wanted.verdict))
    if wanted.model:
        jobs = jobs.filter(model__in=list(ModelVersion.objects.filter(name=storable(wanted.model)).only("pk")))
    if wanted.user:
        jobs = jobs.filter(created_by__in=list(User.objects.filter(username=storable(wanted.user)).only("pk")))
    return jobs


def older_than(jobs: QuerySet[Job], created_at: datetime, job_id: str) -> QuerySet[Job]:
    # The first condition alone is what lets an index start at the right place.
    return jobs.filter(Q(created_at__lt=created_at) | Q(pk__lt=job_id), created_at__lte=created_at)


def page(jobs: QuerySet[Job], before: str = "", after: str = "", size: int = 50) -> Page:
    """Newest first. A cursor that is not one of ours, or that leads nowhere any more, gives the first page."""
    jobs = jobs.order_by(*NEWEST_FIRST)
    if place := _place(after):
        created_at, job_id = place
        newer = jobs.filter(Q(created_at__gt=created_at) | Q(pk__gt=job_id), created_at__gte=created_at)
        if len(rows := list(newer.reverse()[: size + 1])) > size:
            return Page(rows[size - 1 :: -1], _cursor(rows[0]), _cursor(rows[size - 1]))
    elif (place := _place(before)) and (rows := list(older_than(jobs, *place)[: size + 1])):
        return Page(rows[:size], _cursor(rows[size - 1]) if len(rows) > size else "", _cursor(rows[0]))
    rows = list(jobs[: size + 1])
    return Page(rows[:size], _cursor(rows[size - 1]) if len(rows) > size else "", "")


def _cursor(job: Job) -> str:
    return f"{(job.created_at - _EPOCH) // _MICROSECOND}.{job.id}"


def _place(cursor: str) -> tuple[datetime, str] | None:
    microseconds, _, job_id = cursor.partition(".")
    try:
        return _EPOCH + int(microseconds) * _MICROSECOND, storable(job_id)
    except (ValueError, OverflowError):
        return None
