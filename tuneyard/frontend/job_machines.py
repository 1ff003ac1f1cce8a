"""The machines of a job on several, as its page lists them."""

from dataclasses import dataclass

from tuneyard.jobs.attempts import members
from tuneyard.jobs.models import Job
from tuneyard.spec.members import SLOW_SHARE, labelled, speed_metric


@dataclass(frozen=True)
class MachineRow:
    number: int
    worker: str
    log_label: str
    speed: float | None
    """As a share of the quickest one's."""

    @property
    def is_slow(self) -> bool:
        return self.speed is not None and self.speed < SLOW_SHARE


def machine_rows(job: Job) -> list[MachineRow]:
    """Those of the latest attempt. On a cluster, all are one worker's."""
    if job.machines == 1 or not (latest := job.attempts.filter(kind="train").order_by("created_at").last()):
        return []
    workers = list(members.of(latest).values_list("worker__name", flat=True))
    return [
        MachineRow(place + 1, worker, labelled("", place).strip(), job.latest_metrics.get(speed_metric(place)))
        for place, worker in enumerate(workers * job.machines if latest.worker.is_cluster else workers)
    ]
