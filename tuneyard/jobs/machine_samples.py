"""What a job's machines were doing. Samples go by the clock, so those of a failed attempt stay, to show why."""

import math

from django.db.models import F, Q, TextField
from django.db.models.functions import Cast

from tuneyard.jobs.models import Job, MachineSample
from tuneyard.platform import statements

_newest = statements.Lookup(lambda id: MachineSample.objects.filter(job=id).only("number").order_by("-number")[:1])


def _count(job: Job) -> int:
    newest = _newest.first(job.id)
    return newest.number if newest else 0


def record(job: Job, samples: list[MachineSample]) -> None:
    """Under the job's lock."""
    MachineSample.objects.bulk_create(numbered(job, samples))


def numbered(job: Job, samples: list[MachineSample]) -> list[MachineSample]:
    """Ready for storing, under the job's lock."""
    if samples:
        for number, sample in enumerate(samples, _count(job) + 1):
            sample.job, sample.number = job, number
    return samples


def thinned(job: Job, most: int = 500) -> list[str]:
    """Every nth and the newest, oldest first. n is a power of two, so that a live chart's points stay put.

    Each is JSON, with its `time`. Open pages ask often, and decoding the samples would take most of the time.
    """
    count = _count(job)
    stride = 2 ** math.ceil(math.log2(max(1, count / most)))
    samples = job.machine_samples.filter(number__lte=count).alias(rest=F("number") % stride)
    picked = samples.filter(Q(rest=0) | Q(number=count)).order_by("number")
    rows = picked.values_list("time", Cast("data", TextField()))
    return [f'{{"time": {time.timestamp()}, {data.removeprefix("{")}' for time, data in rows]
