"""The scheduling rules, as a pure function of the queue, the fleet, the teams' usage and the time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from math import inf

from tuneyard.jobs.scheduling.accounts import HOURS_A_GPU_HELD, Account, in_order
from tuneyard.jobs.scheduling.entries import (
    CHAT,
    NORMAL,
    Machine,
    Plan,
    QueuedExport,
    QueuedJob,
    Reservation,
    Running,
    Start,
    Usage,
    Wait,
    Yield,
)
from tuneyard.jobs.scheduling.exports import ExportPlanner
from tuneyard.jobs.scheduling.gangs import Gang
from tuneyard.jobs.scheduling.pool import Pool
from tuneyard.jobs.scheduling.preemption import Hold, Node, cheapest, longest_seconds, yields_in
from tuneyard.jobs.scheduling.supply import Supply

# Per pass, since each preemption takes a transaction of its own. The next pass asks for the rest.
MAX_YIELDS = 8

_RETRY_PAUSE = "Waiting a moment before the next attempt."
_PREEMPTED = "Work of a higher priority needs these GPUs."
_CHAT_GIVES_WAY = "Queued training needs it."
_CHAT_GIVES_WAY_TO_EXPORT = "An export needs its memory."
_CLEARING = "Waiting for other work to save its state and give up its GPUs."


def plan(queue: list[QueuedJob | QueuedExport], fleet: list[Machine], usage: dict[str, Usage], now: datetime) -> Plan:
    """`queue` is oldest first, and `usage` is by team."""
    return _Pass(queue, fleet, usage, now).run()


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(node.machine.name for node in nodes)


class _Pass:
    """Nothing that it holds refers back to it, so all is freed at once. Collecting it took a quarter of a pass."""

    def __init__(
        self, queue: list[QueuedJob | QueuedExport], fleet: list[Machine], usage: dict[str, Usage], now: datetime
    ) -> None:
        self._now, self._plan = now, Plan()
        self._jobs = [item for item in queue if isinstance(item, QueuedJob)]
        self._exports = [item for item in queue if isinstance(item, QueuedExport)]
        self._accounts = defaultdict(lambda: Account(Usage()), {team: Account(item) for team, item in usage.items()})
        running = [item for team in usage.values() for item in team.running]
        self._supply = Supply(fleet, running)
        self._training = {item.worker_id for item in running}
        self._export_planner = ExportPlanner(fleet, self._training)
        self._preempted: set[Running] = set()
        self._started: set[str] = set()
        self._claimed: set[str] = set()
        # By team, region and GPU type: its first job of each priority that waits for a machine.
        self._foremost: dict[tuple[str, str, str], dict[int, tuple[QueuedJob, Reservation]]] = defaultdict(dict)
        self._reserving: set[tuple[str, str, str, int]] = set()
        # The regions, GPU types and priorities in which a job has waited for devices with no reservation.
        self._passed_over: set[tuple[str, str, int]] = set()
        self._unheld: list[QueuedJob] = []

    def run(self) -> Plan:
        self._stop_teams_out_of_hours()
        levels: dict[int, list[QueuedJob]] = {NORMAL: []}
        for job in self._jobs:
            levels.setdefault(job.priority, []).append(job)
            if job.downloading_to and (found := self._supply.find(job.downloading_to, job.gpu_type)):
                found[0].download(found[1], job)
        for job in self._jobs:
            if job.reservation and job.reservation.is_clearing:
                self._take_preempted_devices(job, job.reservation)
        for priority in sorted(levels, reverse=True):
            if priority == NORMAL:
                self._plan.decisions += map(self._place_export, self._exports)
            for job in in_order(levels[priority], lambda team: self._accounts[team].usage_score):
                if job.id not in self._started:
                    self._plan.decisions.append(self._decide(job))
            if priority > min(levels):
                self._hold_against_lower_priorities()
        self._number_places(levels)
        return self._plan

    def _decide(self, job: QueuedJob) -> Start | Wait:
        account, pools = self._accounts[job.team], self._supply.pools_for(job)
        if job.id in self._claimed:
            return self._start_sooner(job, account, pools)
        if reason := self._obstacle(job, account):
            if job.is_warm and reason == _RETRY_PAUSE and account.allows(job.gpus):
                self._keep_through_pause(job, account, pools)
            return Wait(job.id, reason, is_blocked=reason != _RETRY_PAUSE)
        if not account.allows(job.all_gpus, longest_seconds(job)):
            return self._wait_for_quota(job, account, pools)
        if job.machines > 1:
            return self._decide_gang(job, account, [Gang.of(pool, job) for pool in pools])
        if job.downloading_to:
            if found := self._supply.find(job.downloading_to, job.gpu_type):
                self._keep_if_warm(job, *found)
            return self._downloading(job, pools, Wait(job.id, ""))
        for pool in pools:
            if node := pool.free_for(job) or pool.backfill_for(job):
                return self._start(job, pool, node)
            if job.model.source == "hub" and (node := pool.idle_without_model(job)):
                return self._downloading(job, pools, self._download(job, pool, node))
        return self._preempt_or_wait(job, pools)

    def _obstacle(self, job: QueuedJob, account: Account) -> str:
        """Why the job could not start even with free devices. Such a job reserves nothing."""
        if account.usage.out_of_hours:
            return account.usage.out_of_hours
        if job.all_gpus > account.limit:
            cause = f"Your team's quota of GPUs at once is now {account.limit}, and this takes {job.all_gpus}."
            return f"{cause} Ask a site admin to raise it, or submit it again with fewer."
        if job.not_before and job.not_before > self._now:
            return _RETRY_PAUSE
        return self._supply.lack(job)

    def _start(self, job: QueuedJob, pool: Pool, *nodes: Node) -> Start:
        """`job.gpus` is what it takes of each node."""
        self._accounts[job.team].held += job.gpus * len(nodes)
        self._started.add(job.id)
        self._training.update(node.machine.worker_id for node in nodes)
        self._plan.reservations.pop(job.id, None)
        # Starting this job raises the team's usage, which must not push back the larger job that it overtook.
        for overtaken, reservation in self._foremost[job.team, job.region, job.gpu_type].values():
            self._plan.reservations[overtaken.id] = reservation
        reason = f"Asking {_names(nodes)} for the GPUs." if pool.is_cluster else f"Starting on {_names(nodes)}."
        (leader, devices), *followers = ((node.machine.worker_id, pool.give(node, job)) for node in nodes)
        return Start(job.id, leader, job.attempt_kind, devices, reason, tuple(followers))

    def _decide_gang(self, job: QueuedJob, account: Account, gangs: list[Gang]) -> Start | Wait:
        for gang in [] if job.downloading_to else gangs:
            if nodes := gang.ready():
                return self._start(gang.share, gang.pool, *nodes)
        if job.reservation:
            self._plan.reservations[job.id] = job.reservation
        foremost = self._foremost[job.team, job.region, job.gpu_type]
        reason = f"Waiting for {job.machines} machines of {job.gpus} × {job.gpu_type} in {job.region} to come free."
        # One at a time for each team, or a long queue of such jobs would idle every machine.
        if job.priority in foremost:
            return Wait(job.id, "" if job.downloading_to else reason)
        foremost[job.priority] = job, job.reservation or Reservation(self._now)
        if job.downloading_to:
            account.reserve(job.all_gpus)
            return Wait(job.id, "")
        could_hold = any(gang.could_hold() for gang in gangs)
        for gang in gangs if job.model.source == "hub" else []:
            if lacking := gang.to_download_for(idle=could_hold):
                account.reserve(job.all_gpus)
                for node in lacking:
                    gang.pool.download(node, gang.share)
                leader, *others = (node.machine.worker_id for node in lacking)
                reason = f"Downloading {job.model.name} to {_names(lacking)}. No GPU is held meanwhile."
                return Start(job.id, leader, "fetch", [], reason, tuple((worker, []) for worker in others))
        for gang in gangs if len(self._plan.yields) < MAX_YIELDS else []:
            if cleared := gang.to_clear():
                for victim in (victim for victims in cleared.values() for victim in victims):
                    self._preempt(victim, _CHAT_GIVES_WAY if victim.priority == CHAT else _PREEMPTED)
                self._hold_gang(gang, list(cleared))
                return Wait(job.id, _CLEARING)
        for gang in gangs:
            if nodes := gang.to_hold(job.reservation.members if job.reservation else ()):
                self._hold_gang(gang, nodes)
                return Wait(job.id, f"{reason} They are being kept for it.")
        if could_hold:
            account.reserve(job.all_gpus)
            # Others hold what it needs, and could do so in turns for ever. It queues behind them if it is next.
            if (job.region, job.gpu_type, job.priority) not in self._passed_over:
                self._plan.reservations[job.id] = foremost[job.priority][1]
        return Wait(job.id, reason)

    def _hold_gang(self, gang: Gang, nodes: list[Node]) -> None:
        job, foremost = gang.job, self._foremost[gang.job.team, gang.job.region, gang.job.gpu_type]
        ready = {node: node.ready_in(gang.share.gpus, job.priority) for node in nodes}
        members = tuple(sorted(node.machine.worker_id for node in nodes))
        seconds, reservation = self._promised(
            max(seconds for seconds, _ in ready.values()), replace(foremost[job.priority][1], members=members)
        )
        for node, (_, spare) in ready.items():
            gang.pool.hold(node, Hold(job.priority, seconds, spare if seconds > 0 else 0))
        self._accounts[job.team].reserve(job.all_gpus, seconds)
        foremost[job.priority] = job, reservation
        if job.reservation or any(node.free or node.leaving for node in nodes):
            self._plan.reservations[job.id] = reservation

    def _promised(self, seconds: float, reservation: Reservation) -> tuple[float, Reservation]:
        """The seconds until it starts, which are never more than it was first told."""
        if reservation.starts_by:
            return min(seconds, (reservation.starts_by - self._now).total_seconds()), reservation
        starts_by = self._now + timedelta(seconds=seconds) if seconds < inf else None
        return seconds, replace(reservation, starts_by=starts_by)

    def _download(self, job: QueuedJob, pool: Pool, node: Node) -> Start | Wait:
        """Download the model under an attempt that holds no device, so that no GPU waits for the network."""
        reason = f"Downloading {job.model.name} to {node.machine.name}. No GPU is held meanwhile."
        is_new = pool.download(node, job)
        self._keep_if_warm(job, pool, node)
        return Start(job.id, node.machine.worker_id, "fetch", [], reason) if is_new else Wait(job.id, reason)

    def _keep_if_warm(self, job: QueuedJob, pool: Pool, node: Node) -> None:
        """A job that took the device meanwhile would leave the endpoint down for as long as it trains."""
        if job.is_warm and len(node.free) >= job.gpus:
            pool.give(node, job)

    def _keep_through_pause(self, job: QueuedJob, account: Account, pools: list[Pool]) -> None:
        account.reserve(job.gpus)
        for pool in pools:
            if node := pool.free_for(job):
                self._keep_if_warm(job, pool, node)
                return

    def _downloading(self, job: QueuedJob, pools: list[Pool], decision: Start | Wait) -> Start | Wait:
        """Others may take the devices that it is downloading for, so a job keeps the machine that it held."""
        if job.reservation:
            self._plan.reservations[job.id] = job.reservation
        if not (job.reservation and self._hold(job, pools)):
            self._accounts[job.team].reserve(job.gpus)
        return decision

    def _preempt_or_wait(self, job: QueuedJob, pools: list[Pool]) -> Start | Wait:
        is_hub, may_ask = job.model.source == "hub", len(self._plan.yields) < MAX_YIELDS
        for pool in pools if may_ask else []:
            if (node := pool.to_clear_for(job, with_model=True)) and (
                found := node.victims_for(job.gpus, job.priority)
            ):
                return self._clear(job, pool, node, found[1])
            if is_hub and (node := pool.to_clear_for(job, with_model=False)):
                return self._downloading(job, pools, self._download(job, pool, node))
        could_hold = any(pool.could_hold(job) for pool in pools)
        if is_hub and not could_hold:
            for pool in pools:
                if node := pool.busy_without_model(job):
                    return self._downloading(job, pools, self._download(job, pool, node))
        reason = f"Waiting for {job.gpus} × {job.gpu_type} in {job.region} to come free."
        if not is_hub and any(pool.idle_without_model(job) for pool in pools):
            reason += f" The idle workers lack the model folder {job.model.name} as it was when the job was submitted."
        if job.reservation:
            self._plan.reservations[job.id] = replace(job.reservation, is_clearing=False)
        else:
            self._passed_over.add((job.region, job.gpu_type, job.priority))
        if self._hold(job, pools):
            return Wait(job.id, f"{reason} A machine is being kept for it.")
        # Devices that another program occupies may never come free, and the quota must not wait for them.
        if could_hold and (line := (job.team, job.region, job.gpu_type, job.priority)) not in self._reserving:
            self._reserving.add(line)
            self._accounts[job.team].reserve(job.gpus)
            # Tell only the team's first job, since this reason changes often and each change is an event.
            if any(pool.held_from(job) for pool in pools):
                reason += " Those that are idle are being kept for larger work that comes first."
        return Wait(job.id, reason)

    def _hold(self, job: QueuedJob, pools: list[Pool]) -> bool:
        """Keep a machine's devices as they come free, or smaller jobs could keep this one waiting for ever."""
        if job.gpus == 1 or not (pool := next((pool for pool in pools if pool.could_hold(job)), None)):
            return False
        # Hold one machine per team, or a long queue of large jobs would idle every machine.
        if job.priority in (foremost := self._foremost[job.team, job.region, job.gpu_type]):
            self._unheld.append(job)
            return False
        reservation = replace(job.reservation, is_clearing=False) if job.reservation else Reservation(self._now)
        node = pool.by_worker.get(reservation.worker_id)
        if not (node and pool.is_open_to(node, job)):
            node = pool.to_hold_for(job)
            reservation = Reservation(reservation.since, node.machine.worker_id if node else "")
        if node:
            seconds, spare = node.ready_in(job.gpus, job.priority)
            seconds, reservation = self._promised(seconds, reservation)
            pool.hold(node, Hold(job.priority, seconds, spare if seconds > 0 else 0))
            self._accounts[job.team].reserve(job.gpus, seconds)
            self._reserving.add((job.team, job.region, job.gpu_type, job.priority))
        foremost[job.priority] = job, reservation
        # While the machine is full, nothing has been kept from anyone, and a lighter user may still go first.
        if job.reservation or (node and node.free):
            self._plan.reservations[job.id] = reservation
        return node is not None

    def _hold_against_lower_priorities(self) -> None:
        for job in self._unheld:
            for pool in self._supply.pools_for(job):
                if node := pool.to_hold_for(job):
                    pool.hold(node, Hold(job.priority, *node.ready_in(job.gpus, job.priority)))
                    break
        self._unheld.clear()

    def _clear(self, job: QueuedJob, pool: Pool, node: Node, victims: list[Running]) -> Wait:
        for victim in victims:
            self._preempt(victim, _CHAT_GIVES_WAY if victim.priority == CHAT else _PREEMPTED)
        pool.claim(node, job)
        self._accounts[job.team].reserve(job.gpus)
        if victims or job.reservation:
            since = job.reservation.since if job.reservation else self._now
            self._plan.reservations[job.id] = Reservation(since, node.machine.worker_id, is_clearing=True)
        return Wait(job.id, _CLEARING)

    def _preempt(self, victim: Running, reason: str) -> None:
        self._preempted.add(victim)
        self._accounts[victim.team].leaving += victim.gpus
        self._plan.yields.append(Yield(victim, reason))
        if found := self._supply.find(victim.worker_id, victim.gpu_type):
            found[0].evict(found[1], victim)

    def _take_preempted_devices(self, job: QueuedJob, reservation: Reservation) -> None:
        """Before anything else is placed, so that the devices go to the job that asked for them."""
        account, found = self._accounts[job.team], self._supply.find(reservation.worker_id, job.gpu_type)
        if not found or job.machines > 1 or job.downloading_to or self._obstacle(job, account):
            return
        pool, node = found
        if not pool.is_open_to(node, job) or account.excess(job.gpus) > account.leaving:
            return
        if len(node.free) >= job.gpus and account.allows(job.gpus):
            self._plan.decisions.append(self._start(job, pool, node))
        elif len(node.free) + node.leaving >= job.gpus:
            self._clear(job, pool, node, [])
            self._claimed.add(job.id)

    def _start_sooner(self, job: QueuedJob, account: Account, pools: list[Pool]) -> Start | Wait:
        """Other devices may come free before those that are being cleared for it."""
        if account.excess(0) <= 0 and (node := pools[0].free_for(job)):
            account.reserved -= job.gpus
            return self._start(job, pools[0], node)
        return Wait(job.id, _CLEARING)

    def _wait_for_quota(self, job: QueuedJob, account: Account, pools: list[Pool]) -> Wait:
        excess = int(account.excess(job.gpus)) - account.leaving
        may_ask = len(self._plan.yields) < MAX_YIELDS and not job.downloading_to and job.machines == 1
        if 0 < excess <= account.preemptible_gpus and may_ask:
            for pool, node, victims in self._own_victims(job, account, pools, excess):
                return self._clear(job, pool, node, victims)
        if job.reservation:
            self._plan.reservations[job.id] = job.reservation
        account.reserve(job.all_gpus)
        cause = f"Your team's quota of GPUs at once is {account.limit}, and its other work has them or comes first."
        return Wait(job.id, f"{cause} This starts when enough of that has ended.")

    def _own_victims(
        self, job: QueuedJob, account: Account, pools: list[Pool], excess: int
    ) -> Iterator[tuple[Pool, Node, list[Running]]]:
        """The team's work that would make room in its quota, where the job would then have devices too."""
        own = [
            item for item in account.preemptible if item not in self._preempted and not yields_in(item, job.priority)
        ]
        for pool in pools if own else []:
            if (free := pool.free_for(job)) and (found := cheapest(own, excess)):
                yield pool, free, found[1]
            nodes = dict.fromkeys(pool.by_worker.get(item.worker_id) for item in own)
            options = [
                (found, node)
                for node in nodes
                if node and pool.is_open_to(node, job)
                if (found := node.victims_for(job.gpus, job.priority, job.team, excess))
            ]
            if options:
                (_, victims), node = min(options, key=lambda option: option[0][0])
                yield pool, node, victims

    def _stop_teams_out_of_hours(self) -> None:
        for account in self._accounts.values():
            for item in account.usage.running if account.usage.out_of_hours else []:
                if not item.is_leaving and len(self._plan.yields) < MAX_YIELDS:
                    self._preempt(item, account.usage.out_of_hours)

    def _place_export(self, export: QueuedExport) -> Start | Wait:
        if export.not_before and export.not_before > self._now:
            return Wait(export.id, _RETRY_PAUSE)
        return self._export_planner.place(export, self._hold_for_export)

    def _hold_for_export(self, worker_id: str) -> None:
        for pool, node in self._supply.nodes_of(worker_id):
            pool.hold(node, Hold(CHAT, seconds=0, spare=0))
            for chat in [item for item in node.running if item.priority == CHAT and item.preemptible]:
                self._preempt(chat, _CHAT_GIVES_WAY_TO_EXPORT)

    def _number_places(self, levels: dict[int, list[QueuedJob]]) -> None:
        """The order in which they would start, each counting against its team as it did."""
        usage_scores = {team: account.usage_score for team, account in self._accounts.items()}
        counts: Counter[tuple[str, str]] = Counter()
        for priority in sorted(levels, reverse=True):
            waiting = [job for job in levels[priority] if job.id not in self._started]
            for job in in_order(waiting, usage_scores.__getitem__):
                usage_scores[job.team] += HOURS_A_GPU_HELD * job.all_gpus
                counts[job.region, job.gpu_type] += 1
                self._plan.places[job.id] = counts[job.region, job.gpu_type]
