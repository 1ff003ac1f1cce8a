"""Choosing the machines for a job that needs several. Each choice is of all of them or of none.

So two such jobs never have a part each, and cannot wait for each other. A cluster counts as one member with all of the
job's GPUs, since Slurm finds the nodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from heapq import nsmallest
from typing import Any

from tuneyard.jobs.scheduling.entries import QueuedJob, Running
from tuneyard.jobs.scheduling.pool import Pool
from tuneyard.jobs.scheduling.preemption import Node


@dataclass(frozen=True)
class Gang:
    """A job, as one pool would run it."""

    pool: Pool
    job: QueuedJob
    members: int
    share: QueuedJob
    """What one member takes."""

    @staticmethod
    def of(pool: Pool, job: QueuedJob) -> "Gang":
        if pool.is_cluster:
            return Gang(pool, job, 1, replace(job, gpus=job.all_gpus))
        return Gang(pool, job, job.machines, job)

    def ready(self) -> list[Node] | None:
        """Those with the model and free devices. The tightest fits leave whole machines to others."""
        among = self.pool.could_hold(self.job) & self.pool.unheld_with_free(self.share.gpus)
        return self._best(among, lambda node: len(node.free))

    def to_download_for(self, *, idle: bool) -> list[Node] | None:
        """Some of them lack the model."""
        among = self.pool.usable(self.job) & (self.pool.unheld_with_free(self.share.gpus) if idle else -1)
        has_model = self.pool.suited(self.job)
        found = self._best(among, lambda node: (not node.bit & has_model, -len(node.free)))
        return found and [node for node in found if not node.bit & has_model]

    def to_clear(self) -> dict[Node, list[Running]] | None:
        """With what must yield on each."""
        if not self.pool.may_clear:
            return None
        among = self.pool.could_hold(self.job) & ~self.pool.held
        among &= self.pool.may_clear | self.pool.unheld_with_free(self.share.gpus)
        options = {
            node: found
            for network in self._networks(among)
            for node in self.pool.nodes_in(network)
            if (found := node.victims_for(self.share.gpus, self.job.priority))
        }
        nodes = self._best(sum(node.bit for node in options), lambda node: options[node][0])
        return {node: options[node][1] for node in nodes} if nodes else None

    def to_hold(self, held_before: tuple[str, ...]) -> list[Node] | None:
        """It keeps those that it held, unless another is free now. Otherwise none might ever drain."""
        gpus, priority = self.share.gpus, self.job.priority

        def cost(node: Node) -> tuple[Any, ...]:
            is_new = node.machine.worker_id not in held_before
            return len(node.free) < gpus, is_new, node.ready_in(gpus, priority)[0], -len(node.free)

        return self._best(self.pool.could_hold(self.job) & ~self.pool.held, cost, failures_count=False)

    def could_hold(self) -> bool:
        return any(self._networks(self.pool.could_hold(self.job)))

    def could_ever_run(self) -> bool:
        is_hub = self.job.model.source == "hub"
        return any(self._networks(self.pool.large_enough(self.job) if is_hub else self.pool.suited(self.job)))

    def _networks(self, among: int) -> Iterator[int]:
        """Of each network that has enough of these machines, those machines."""
        for network in self.pool.networks.values():
            if (found := network & among).bit_count() >= self.members:
                machine = self.pool.first(found).machine
                if not machine.is_cluster or machine.most_nodes(self.job.gpus) >= self.job.machines:
                    yield found

    def _best(self, among: int, cost: Callable[[Node], Any], *, failures_count: bool = True) -> list[Node] | None:
        """The network whose dearest member costs the least."""
        failed_on = self.job.failed_on if failures_count else frozenset()

        def rank(node: Node) -> tuple[bool, Any]:
            return node.machine.worker_id in failed_on, cost(node)

        choices = [nsmallest(self.members, self.pool.nodes_in(found), key=rank) for found in self._networks(among)]
        return min(choices, key=lambda nodes: rank(nodes[-1]), default=None)
