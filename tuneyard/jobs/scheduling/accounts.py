"""Teams during a pass: whose job comes next, and what their quotas leave."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from math import inf

from tuneyard.jobs.scheduling.entries import QueuedJob, Usage

# A GPU counts as used for this long from the moment it is given, or one team would get the whole of an idle fleet.
HOURS_A_GPU_HELD = 1


class Account:
    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self.limit = inf if usage.most_gpus is None else usage.most_gpus
        self.held = sum(item.gpus for item in usage.running)
        self.leaving = sum(item.gpus for item in usage.running if item.is_leaving)
        self.preemptible = [item for item in usage.running if item.preemptible and not item.is_leaving]
        self.preemptible_gpus = sum(item.gpus for item in self.preemptible)
        # Kept for jobs that wait, or the team's own later jobs could fill its quota for ever.
        self.reserved = 0
        self._needed_in = inf

    @property
    def usage_score(self) -> float:
        return self.usage.recent_hours + HOURS_A_GPU_HELD * self.held

    def excess(self, gpus: int) -> float:
        return self.held + self.reserved + gpus - self.limit

    def allows(self, gpus: int, seconds: float = inf) -> bool:
        """What is reserved may be borrowed by a job that ends before it is needed."""
        return self.excess(gpus) <= 0 or (self.held + gpus <= self.limit and seconds < self._needed_in < inf)

    def reserve(self, gpus: int, needed_in: float = 0) -> None:
        self.reserved += gpus
        self._needed_in = min(self._needed_in, 0 if needed_in == inf else needed_in)


def in_order(jobs: list[QueuedJob], usage_score: Callable[[str], float]) -> Iterator[QueuedJob]:
    """`jobs` are of one priority, oldest first. A team's standing is asked again after each of its jobs."""
    yield from (job for job in jobs if job.is_warm)
    jobs = [job for job in jobs if not job.is_warm]
    reserved = [(job.reservation.since, age, job) for age, job in enumerate(jobs) if job.reservation]
    yield from (job for _, _, job in sorted(reserved))
    lines: dict[str, deque[int]] = defaultdict(deque)
    for age, job in enumerate(jobs):
        if not job.reservation:
            lines[job.team].append(age)
    heads = sorted((usage_score(team), line.popleft(), team) for team, line in lines.items())
    while heads:
        _, age, team = heads[0]
        yield jobs[age]
        if line := lines[team]:
            heapq.heapreplace(heads, (usage_score(team), line.popleft(), team))
        else:
            heapq.heappop(heads)
