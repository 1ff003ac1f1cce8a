"""The fleet during a pass: its pools, and what it lacks."""

from collections import Counter, defaultdict

from tuneyard.jobs.scheduling.entries import Machine, QueuedJob, Running
from tuneyard.jobs.scheduling.gangs import Gang
from tuneyard.jobs.scheduling.pool import Pool
from tuneyard.jobs.scheduling.preemption import Node


class Supply:
    def __init__(self, fleet: list[Machine], running: list[Running]) -> None:
        by_machine: dict[tuple[str, str], list[Running]] = defaultdict(list)
        for item in running:
            by_machine[item.worker_id, item.gpu_type].append(item)
        self._machines: dict[tuple[str, str], list[Machine]] = defaultdict(list)
        for machine in fleet:
            self._machines[machine.region, machine.gpu_type].append(machine)
        self._pools: dict[tuple[str, str, bool], list[Pool]] = defaultdict(list)
        self._nodes: dict[str, dict[str, tuple[Pool, Node]]] = defaultdict(dict)
        self._lacks: dict[tuple[object, ...], str] = {}
        for (region, gpu_type), machines in self._machines.items():
            for is_cluster in (False, True):
                if members := [item for item in machines if item.is_cluster == is_cluster and not item.is_draining]:
                    pool = Pool(members, by_machine)
                    for is_service in [False] if is_cluster else [False, True]:
                        self._pools[region, gpu_type, is_service].append(pool)
                    for worker_id, node in pool.by_worker.items():
                        self._nodes[worker_id][gpu_type] = pool, node

    def pools_for(self, job: QueuedJob) -> list[Pool]:
        """Our own machines before a cluster, which has a queue of its own and takes no hosts."""
        return self._pools[job.region, job.gpu_type, job.is_service]

    def find(self, worker_id: str, gpu_type: str) -> tuple[Pool, Node] | None:
        return self._nodes[worker_id].get(gpu_type)

    def nodes_of(self, worker_id: str) -> list[tuple[Pool, Node]]:
        return list(self._nodes[worker_id].values())

    def lack(self, job: QueuedJob) -> str:
        """Why no machine could run it even if all were idle, or nothing."""
        if (
            alike := (job.region, job.gpu_type, job.is_service, job.gpus, job.machines, job.model_key)
        ) not in self._lacks:
            self._lacks[alike] = self._lack(job)
        return self._lacks[alike]

    def _lack(self, job: QueuedJob) -> str:
        pools, kind, region = self.pools_for(job), job.gpu_type, job.region
        if any(pool.suited(job) if job.model.source == "folder" else pool.large_enough(job) for pool in pools):
            return self._lack_of_network(job) if job.machines > 1 else ""
        if not (online := self._machines[region, kind]):
            return f"No {kind} worker is online in {region}. This starts when one is."
        if not (able := [item for item in online if not (job.is_service and item.is_cluster)]):
            return f"The {kind} GPUs online in {region} are a Slurm cluster's, which takes no interactive work."
        if not (able := [item for item in able if item.most_gpus >= job.gpus]):
            most = max(item.most_gpus for item in online)
            return f"No worker online in {region} has {job.gpus} × {kind}; the largest has {most}."
        if job.model.source == "hub" or any(job.model_key in item.model_keys for item in able):
            return f"The {kind} workers in {region} that could run this are being drained. It starts when one is not."
        which = f"No {kind} worker online in {region}"
        return f"{which} has the model folder {job.model.name} as it was when the job was submitted."

    def _lack_of_network(self, job: QueuedJob) -> str:
        if any(Gang.of(pool, job).could_ever_run() for pool in self.pools_for(job)):
            return ""
        able = [
            item
            for item in self._machines[job.region, job.gpu_type]
            if item.most_gpus >= job.gpus and not item.is_draining
            if job.model.source == "hub" or job.model_key in item.model_keys
        ]
        networks = Counter(item.network for item in able if item.network and not item.is_cluster)
        most = max([0, *networks.values(), *(item.most_nodes(job.gpus) for item in able if item.is_cluster)])
        need = f"This needs {job.machines} machines of {job.gpus} × {job.gpu_type} on one network in {job.region}"
        need += f", each with the model folder {job.model.name}" * (job.model.source == "folder")
        if most:
            return f"{need}, and the most online is {most}. It starts when there are enough."
        return f"{need}, and no such worker names one. Have the operator start them with --network and --interface."
