"""What a job's machines were doing. Samples go by the clock, so those of a failed attempt stay, to show why."""

import math
from typing import Any

from django.db.models import F, Max

from tuneyard.jobs.models import Job, MachineSample


def _count(job: Job) -> int:
    return job.machine_samples.aggregate(last=Max("number"))["last"] or 0


def record(job: Job, samples: list[MachineSample]) -> None:
    """Under the job's lock."""
    if samples:
        for number, sample in enumerate(samples, _count(job) + 1):
            sample.job, sample.number = job, number
        MachineSample.objects.bulk_create(samples)


def thinned(job: Job, most: int = 500) -> list[dict[str, Any]]:
    """Every nth and the newest, oldest first. n is a power of two, so that a live chart's points stay put."""
    count = _count(job)
    stride = 2 ** math.ceil(math.log2(max(1, count / most)))
    samples = job.machine_samples.filter(number__lte=count).alias(rest=F("number") % stride)
    picked = samples.filter(rest=0) | samples.filter(number=count)
    return [{"time": sample.time.timestamp(), **sample.data} for sample in picked.order_by("number")]
