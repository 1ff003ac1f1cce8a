"""The queue and the fleet for Prometheus, read from the database at each scrape. No label names a team or a job."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from django.db.models import Count, Min, QuerySet
from django.utils import timezone
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tuneyard.jobs.fleet import registry
from tuneyard.jobs.kinds import job
from tuneyard.jobs.models import WORK_MODELS, Attempt, Work, Worker
from tuneyard.jobs.quotas import tallies

Series = Mapping[tuple[str, ...], float]


class FleetCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        yield from _queue()
        yield from _attempts()
        yield from _fleet()


def _gauge(name: str, meaning: str, labels: list[str], series: Series) -> Metric:
    gauge = GaugeMetricFamily(f"tuneyard_{name}", meaning, labels=labels)
    for values, value in series.items():
        gauge.add_metric(values, value)
    return gauge


def _counts(rows: QuerySet[Any], *fields: str) -> dict[tuple[str, ...], int]:
    return {tuple(values): count for *values, count in rows.order_by().values_list(*fields).annotate(Count("pk"))}


def _queue() -> Iterator[Metric]:
    unfinished = [status for status in Work.Status.values if status not in Work.ENDED]
    work: dict[tuple[str, ...], int] = {}
    for kind in WORK_MODELS:
        found = _counts(kind.objects.filter(status__in=unfinished), "status")
        work |= {(kind.NOUN, status): found.get((status,), 0) for status in unfinished}
    yield _gauge("work", "Jobs, exports, hosts and generations that have not ended.", ["kind", "status"], work)

    now, labels = timezone.now(), ["region", "gpu_type"]
    queued = job.KIND.rows().filter(status=Work.Status.QUEUED)
    yield _gauge("queued_jobs", "Jobs that wait for devices.", labels, _counts(queued, *labels))
    oldest = queued.order_by().values_list(*labels).annotate(Min("created_at"))
    ages: Series = {(region, gpu_type): (now - since).total_seconds() for region, gpu_type, since in oldest}
    yield _gauge("oldest_queued_job_seconds", "Since the oldest of them was submitted.", labels, ages)


def _attempts() -> Iterator[Metric]:
    live = _counts(Attempt.objects.filter(ended_at=None), "kind")
    yield _gauge("live_attempts", "Attempts that hold a lease.", ["kind"], live)
    ended = tallies.ended_attempts()
    yield _gauge("ended_attempts", "Attempts that have ended, of work that is not deleted.", ["kind", "outcome"], ended)


def _fleet() -> Iterator[Metric]:
    held = registry.held_devices()
    workers: Counter[tuple[str, ...]] = Counter()
    devices: Counter[tuple[str, ...]] = Counter()
    for worker in registry.known_workers().select_related("token"):
        state = "offline" if not worker.online else "draining" if worker.draining else "online"
        workers[worker.region_id, state] += 1
        for device in worker.devices:
            devices[worker.region_id, device["gpu_type"], _device_state(worker, device, held[worker.id])] += 1
    yield _gauge("workers", "Workers whose token is not revoked.", ["region", "state"], workers)
    yield _gauge("devices", "Their GPUs and CPU slots.", ["region", "gpu_type", "state"], devices)


def _device_state(worker: Worker, device: dict[str, Any], held: set[int]) -> str:
    if device["index"] in held:
        return "busy"
    return "free" if worker.online and not worker.draining and not device["occupied"] else "unavailable"
