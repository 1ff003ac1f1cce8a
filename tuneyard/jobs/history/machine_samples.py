"""What a job's machines were doing. Samples go by the clock, so those of a failed attempt stay, to show why."""

import math
from datetime import UTC, datetime

import orjson
from django.db.models import F, Max, OuterRef, Q, Subquery, TextField
from django.db.models.functions import Cast

from tuneyard.jobs.history.events import from_report
from tuneyard.jobs.models import Job, MachineSample
from tuneyard.spec.events import Event


def record(received: dict[str, list[Event]]) -> None:
    """`Machine` events, by job id. The caller holds the jobs' locks, since the samples are numbered without gaps."""
    if not received:
        return
    rows = [(job_id, from_report(event)) for job_id, sent in received.items() for event in sent]
    samples = [
        MachineSample(job_id=id, machine=row.data.pop("machine"), time=row.time, data=row.data) for id, row in rows
    ]
    counts: dict[tuple[str, int], int] = {}
    for machine in {sample.machine for sample in samples}:
        newest = MachineSample.objects.filter(job=OuterRef("pk"), machine=machine).order_by("-number")
        found = Job.objects.filter(pk__in=received).values_list("pk", Subquery(newest.values("number")[:1]))
        counts |= {(job_id, machine): number or 0 for job_id, number in found}
    for sample in samples:
        sample.number = counts[sample.job_id, sample.machine] = counts[sample.job_id, sample.machine] + 1
    MachineSample.objects.bulk_create(samples)


def thinned(job: Job, machine: int, most: int) -> list[orjson.Fragment]:
    """Every nth and the newest, oldest first. n is a power of two, so that a live chart's points stay put."""
    stored = job.machine_samples.filter(machine=machine)
    count = stored.aggregate(newest=Max("number", default=0))["newest"]
    stride = 2 ** math.ceil(math.log2(max(1, count / most)))
    samples = stored.filter(number__lte=count).alias(rest=F("number") % stride)
    picked = samples.filter(Q(rest=0) | Q(number=count)).order_by("number")
    # Open pages ask often, and decoding the samples only to encode them again would take most of the time.
    rows = picked.values_list(Cast("time", TextField()), Cast("data", TextField()))
    return [orjson.Fragment(f'{{"time":{_epoch_seconds(time)},{data.removeprefix("{")}') for time, data in rows]


def _epoch_seconds(stored: str) -> float:
    # The connection is in UTC. PostgreSQL says so in the text, and SQLite does not.
    return datetime.fromisoformat(stored).replace(tzinfo=UTC).timestamp()
