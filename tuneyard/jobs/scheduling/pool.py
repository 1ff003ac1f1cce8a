"""The machines of one region and GPU type, indexed so that placing a job does not walk through them.

A set of machines is an integer with a bit for each, so that intersecting two is one operation.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator

from tuneyard.jobs.scheduling.entries import Machine, QueuedJob, Running
from tuneyard.jobs.scheduling.preemption import Cost, Hold, Node


class _Counts:
    """Machines by some number of devices."""

    def __init__(self) -> None:
        self._by_count: dict[int, int] = {}
        self._count_of: dict[int, int] = {}
        self._at_least: dict[int, int] = {}

    def set(self, bit: int, count: int) -> None:
        if (before := self._count_of.get(bit)) == count:
            return
        if before is not None:
            self._by_count[before] ^= bit
        self._by_count[count] = self._by_count.get(count, 0) | bit
        self._count_of[bit] = count
        self._at_least.clear()

    def at_least(self, least: int) -> int:
        if least not in self._at_least:
            self._at_least[least] = sum(bits for count, bits in self._by_count.items() if count >= least)
        return self._at_least[least]

    def best(self, among: int, choose: Callable[[list[int]], int]) -> int:
        return among & self._by_count[choose([count for count, bits in self._by_count.items() if bits & among])]


class _Ranking:
    """Machines by a cost, which is worked out when first needed, and again only for those that change."""

    def __init__(self, cost_of: Callable[[Node], Cost | None]) -> None:
        self._cost_of = cost_of
        self._entries: dict[int, tuple[Cost, int]] = {}
        self._sorted: list[tuple[Cost, int]] = []
        self._ranked = 0
        self.known = 0

    def best(self, pool: "Pool", among: int) -> Node | None:
        for node in pool.nodes_in(among & ~self.known):
            if entry := self._entries.pop(node.bit, None):
                del self._sorted[bisect_left(self._sorted, entry)]
                self._ranked ^= node.bit
            if (cost := self._cost_of(node)) is not None:
                self._entries[node.bit] = cost, node.bit
                insort(self._sorted, (cost, node.bit))
                self._ranked |= node.bit
        self.known |= among
        if not among & self._ranked:
            return None
        return pool.first(next(bit for _, bit in self._sorted if bit & among))


class Pool:
    def __init__(self, machines: list[Machine], running: dict[tuple[str, str], list[Running]]) -> None:
        self._nodes: list[Node] = []
        self.by_worker: dict[str, Node] = {}
        self._with_model: dict[str, int] = defaultdict(int)
        self._downloading: dict[str, int] = defaultdict(int)
        self._size, self._usable, self._free, self._unpromised = _Counts(), _Counts(), _Counts(), _Counts()
        self.held = self.may_clear = self._busy_downloading = 0
        self._rankings: dict[tuple[str, int, int], _Ranking] = {}
        self._shortest_refused: dict[tuple[object, ...], float] = {}
        self.is_cluster = machines[0].is_cluster
        self.networks: dict[str, int] = defaultdict(int)
        for place, machine in enumerate(machines):
            there = running.get((machine.worker_id, machine.gpu_type), [])
            staying = [item for item in there if not item.is_leaving]
            leaving = sum(item.gpus for item in there if item.is_leaving)
            node = Node(machine, 1 << place, list(machine.free), staying, leaving)
            self._nodes.append(node)
            self.by_worker[machine.worker_id] = node
            if network := machine.worker_id if machine.is_cluster else machine.network:
                self.networks[network] |= node.bit
            for key in machine.model_keys:
                self._with_model[key] |= node.bit
            self._size.set(node.bit, machine.most_gpus)
            # Without the devices that someone else's processes occupy, which may never come free.
            self._usable.set(node.bit, min(machine.most_gpus, len(node.free) + sum(item.gpus for item in there)))
            self._changed(node)

    def nodes_in(self, machines: int) -> Iterator[Node]:
        while machines:
            yield (node := self.first(machines))
            machines ^= node.bit

    def first(self, machines: int) -> Node:
        return self._nodes[(machines & -machines).bit_length() - 1]

    def large_enough(self, job: QueuedJob) -> int:
        return self._size.at_least(job.gpus)

    def suited(self, job: QueuedJob) -> int:
        """Large enough, and with its model."""
        return self._size.at_least(job.gpus) & self._with_model[job.model_key]

    def could_hold(self, job: QueuedJob) -> int:
        return self._usable.at_least(job.gpus) & self._with_model[job.model_key]

    def usable(self, job: QueuedJob) -> int:
        return self._usable.at_least(job.gpus)

    def unheld_with_free(self, gpus: int) -> int:
        return self._free.at_least(gpus) & ~self.held

    def is_open_to(self, node: Node, job: QueuedJob) -> bool:
        return bool(node.bit & self.could_hold(job) & ~self.held)

    def free_for(self, job: QueuedJob) -> Node | None:
        """The tightest fit, which leaves whole machines for the jobs that need them."""
        if not (ready := self.suited(job) & self._free.at_least(job.gpus) & ~self.held):
            return None
        tightest = self._free.best(ready & ~self._failed(job) or ready, min)
        last = self.by_worker.get(job.last_ran_on)
        return last if last and last.bit & tightest else self.first(tightest)

    def held_from(self, job: QueuedJob) -> int:
        """The machines that could start it now, if they were not held for another job."""
        return self.suited(job) & self._free.at_least(job.gpus) & self.held

    def backfill_for(self, job: QueuedJob) -> Node | None:
        if not (idle := self.held_from(job)):
            return None
        # Free devices only get fewer during a pass, so what refused a job refuses any like it that is no shorter.
        alike = (job.gpus, job.model_key, job.priority, job.preemptible, job.has_yielded)
        if alike in self._shortest_refused and job.seconds >= self._shortest_refused[alike]:
            return None
        for node in self.nodes_in(idle):
            if node.hold and (node.hold.spare >= job.gpus or node.hold.lends_to(job)):
                return node
        self._shortest_refused[alike] = job.seconds
        return None

    def idle_without_model(self, job: QueuedJob) -> Node | None:
        idle = self._unpromised.at_least(job.gpus) & self.large_enough(job) & ~self._with_model[job.model_key]
        if not (idle and (idle := idle & ~self.held & ~self._failed(job))):
            return None
        return self.first(self._unpromised.best(idle & self._downloading[job.model_key] or idle, max))

    def busy_without_model(self, job: QueuedJob) -> Node | None:
        if not (among := self._may_download(job) & self._usable.at_least(job.gpus)):
            return None
        among = among & self._downloading[job.model_key] or among & ~self._failed(job) or among
        return self.first(self._free.best(among, max))

    def _may_download(self, job: QueuedJob) -> int:
        """A busy machine gets one model at a time, so that a long queue does not fill its disk at once."""
        return self.large_enough(job) & (self._downloading[job.model_key] | ~self._busy_downloading)

    def to_clear_for(self, job: QueuedJob, *, with_model: bool) -> Node | None:
        """Where the fewest and cheapest would have to yield."""
        among = self.may_clear & ~self.held & (self.suited(job) if with_model else self._may_download(job))
        if not among:
            return None
        gpus, priority = job.gpus, job.priority

        def cost_of(node: Node) -> Cost | None:
            found = node.victims_for(gpus, priority)
            return found and (*found[0], len(node.free) + node.leaving)

        return self._best("clear", job, among, cost_of)

    def to_hold_for(self, job: QueuedJob) -> Node | None:
        """The one that will be ready soonest, or else the nearest to fitting."""
        gpus, priority = job.gpus, job.priority
        among = self.could_hold(job) & ~self.held
        return self._best("hold", job, among, lambda node: (node.ready_in(gpus, priority)[0], -len(node.free)))

    def _best(self, purpose: str, job: QueuedJob, among: int, cost_of: Callable[[Node], Cost | None]) -> Node | None:
        if (key := (purpose, job.gpus, job.priority)) not in self._rankings:
            self._rankings[key] = _Ranking(cost_of)
        ranking = self._rankings[key]
        return ranking.best(self, among & ~self._failed(job)) or (ranking.best(self, among) if job.failed_on else None)

    def _failed(self, job: QueuedJob) -> int:
        return sum(self.by_worker[id].bit for id in job.failed_on if id in self.by_worker) if job.failed_on else 0

    def give(self, node: Node, job: QueuedJob) -> list[int]:
        if node.hold and not node.hold.lends_to(job):
            node.hold.spare -= job.gpus
        devices, node.free = node.free[: job.gpus], node.free[job.gpus :]
        self._occupy(node, job)
        return devices

    def claim(self, node: Node, job: QueuedJob) -> None:
        """Devices that are being given up, and as many free ones as it needs besides."""
        from_leaving = min(node.leaving, job.gpus)
        node.leaving -= from_leaving
        node.free = node.free[job.gpus - from_leaving :]
        self._occupy(node, job)

    def _occupy(self, node: Node, job: QueuedJob) -> None:
        node.running.append(Running("", job.team, node.machine.worker_id, job.gpu_type, job.gpus))
        self._changed(node)

    def evict(self, node: Node, victim: Running) -> None:
        node.running.remove(victim)
        node.leaving += victim.gpus
        self._changed(node)

    def hold(self, node: Node, hold: Hold) -> None:
        node.hold = hold
        self.held |= node.bit

    def download(self, node: Node, job: QueuedJob) -> bool:
        """Whether the download is a new one."""
        is_new = not self._downloading[job.model_key] & node.bit
        self._downloading[job.model_key] |= node.bit
        self._busy_downloading |= node.bit
        node.awaiting_model += job.gpus
        self._unpromised.set(node.bit, max(0, len(node.free) - node.awaiting_model))
        return is_new

    def _changed(self, node: Node) -> None:
        self._free.set(node.bit, len(node.free))
        self._unpromised.set(node.bit, max(0, len(node.free) - node.awaiting_model))
        if not node.machine.is_cluster and (node.leaving or any(item.preemptible for item in node.running)):
            self.may_clear |= node.bit
        for ranking in self._rankings.values():
            ranking.known &= ~node.bit
