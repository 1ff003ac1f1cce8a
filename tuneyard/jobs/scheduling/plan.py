"""The scheduling rules, as a pure function of the queue, the fleet and the time."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime

from tuneyard.spec.worker import AttemptKind, ModelRef

_LESS_RAM = "A merged export takes less with a lower shard_gib."


@dataclass(frozen=True)
class QueuedJob:
    id: str
    region: str
    gpu_type: str
    gpus: int
    model: ModelRef
    not_before: datetime | None = None
    failed_on: frozenset[str] = frozenset()
    """Ids of the workers on which an attempt failed. The fault may be the machine's, so others come first."""


@dataclass(frozen=True)
class QueuedExport:
    id: str
    region: str
    ram_gib: float
    model: ModelRef
    not_before: datetime | None = None
    failed_on: frozenset[str] = frozenset()


@dataclass
class Machine:
    """An online worker's devices of one type."""

    worker_id: str
    name: str
    region: str
    gpu_type: str
    device_count: int
    free: list[int]
    model_keys: set[str] = field(default_factory=set)
    fetching: set[str] = field(default_factory=set)
    """Keys of the models that it is downloading."""
    ram_gib: float = 0
    free_ram_gib: float = 0
    is_training: bool = False
    is_exporting: bool = False


@dataclass(frozen=True)
class Start:
    work_id: str
    worker_id: str
    kind: AttemptKind
    devices: list[int]
    reason: str


@dataclass(frozen=True)
class Wait:
    work_id: str
    reason: str


def plan(queue: list[QueuedJob | QueuedExport], fleet: list[Machine], now: datetime) -> list[Start | Wait]:
    """One decision for each entry. `queue` is in order of precedence."""
    pools: dict[tuple[str, str], list[Machine]] = defaultdict(list)
    regions: dict[str, list[Machine]] = defaultdict(list)
    for machine in fleet:
        copy = replace(machine, free=list(machine.free), fetching=set(machine.fetching))
        pools[machine.region, machine.gpu_type].append(copy)
        regions[machine.region].append(copy)

    def decide(work: QueuedJob | QueuedExport) -> Start | Wait:
        if work.not_before and work.not_before > now:
            return Wait(work.id, "Waiting a moment before the next attempt.")
        if isinstance(work, QueuedExport):
            return _place_export(work, regions[work.region])
        decision = _place_job(work, pools[work.region, work.gpu_type])
        if isinstance(decision, Start) and decision.devices:
            for machine in regions[work.region]:
                machine.is_training |= machine.worker_id == decision.worker_id
        return decision

    return [decide(work) for work in queue]


def _place_job(job: QueuedJob, pool: list[Machine]) -> Start | Wait:
    if not pool:
        return Wait(job.id, f"No {job.gpu_type} worker is online in {job.region}. The job starts when one is.")
    large_enough = [machine for machine in pool if machine.device_count >= job.gpus]
    if not large_enough:
        most = max(machine.device_count for machine in pool)
        return Wait(
            job.id, f"No worker online in {job.region} has {job.gpus} × {job.gpu_type}; the largest has {most}."
        )

    key = job.model.key
    with_model = [machine for machine in large_enough if key in machine.model_keys]
    if ready := [machine for machine in with_model if len(machine.free) >= job.gpus]:
        # The tightest fit leaves whole machines for the jobs that need them.
        machine = min(ready, key=lambda machine: (machine.worker_id in job.failed_on, len(machine.free)))
        devices, machine.free = machine.free[: job.gpus], machine.free[job.gpus :]
        return Start(job.id, machine.worker_id, "train", devices, f"Starting on {machine.name}.")

    if job.model.source == "hub" and (decision := _fetch(job, large_enough, anywhere=not with_model)):
        return decision
    if not with_model:
        which = f"No {job.gpu_type} worker online in {job.region}"
        return Wait(job.id, f"{which} has the model folder {job.model.name} as it was when the job was submitted.")
    # Hold back the machine that is nearest to fitting, or smaller jobs could keep this one waiting for ever.
    max(with_model, key=lambda machine: len(machine.free)).free = []
    return Wait(job.id, f"Waiting for {job.gpus} × {job.gpu_type} in {job.region} to come free.")


def _fetch(job: QueuedJob, machines: list[Machine], *, anywhere: bool) -> Start | Wait | None:
    """Download the weights under an attempt that holds no device, so that no GPU waits for the network."""
    key = job.model.key
    lacking = [machine for machine in machines if key not in machine.model_keys]
    idle = [machine for machine in lacking if len(machine.free) >= job.gpus and machine.worker_id not in job.failed_on]
    if not (useful := lacking if anywhere else idle):
        return None
    machine = max(useful, key=lambda item: (key in item.fetching, item.worker_id not in job.failed_on, len(item.free)))
    reason = f"Downloading {job.model.name} to {machine.name}. No GPU is held meanwhile."
    if key in machine.fetching:
        return Wait(job.id, reason)
    machine.fetching.add(key)
    return Start(job.id, machine.worker_id, "fetch", [], reason)


def _place_export(export: QueuedExport, machines: list[Machine]) -> Start | Wait:
    """Beside training and with no device, but one at a time on a worker, and where its RAM is free or nothing runs."""
    key, where = export.model.key, f"online in {export.region}"
    if not machines:
        return Wait(export.id, f"No worker is {where}. The export starts when one is.")
    with_model = [machine for machine in machines if export.model.source == "hub" or key in machine.model_keys]
    if not with_model:
        return Wait(export.id, f"No worker {where} has the model folder {export.model.name} as it was in training.")
    ram = f"{export.ram_gib:.0f} GiB of RAM"
    if not (large_enough := [machine for machine in with_model if machine.ram_gib >= export.ram_gib]):
        return Wait(export.id, f"No worker {where} has both the model and the {ram} that the export takes. {_LESS_RAM}")
    if not (available := [machine for machine in large_enough if not machine.is_exporting]):
        return Wait(export.id, "Waiting for another export to finish. A worker runs one at a time.")

    if ready := [machine for machine in available if machine.free_ram_gib >= export.ram_gib]:
        chosen = min(
            ready,
            key=lambda item: (item.worker_id in export.failed_on, key not in item.model_keys, item.is_training),
        )
        return _start_export(export, chosen, machines)

    chosen = min(available, key=lambda item: (item.worker_id in export.failed_on, item.is_training, -item.free_ram_gib))
    if not chosen.is_training:
        # Waiting would free nothing more here. The program counts exactly, and succeeds or says what is short.
        return _start_export(export, chosen, machines)
    # Hold back a machine whose jobs have the memory, or later ones could keep the export waiting for ever.
    for machine in _same_worker(chosen, machines):
        machine.free = []
    return Wait(export.id, f"Waiting for {ram} to come free on a worker in {export.region}. {_LESS_RAM}")


def _start_export(export: QueuedExport, chosen: Machine, machines: list[Machine]) -> Start:
    for machine in _same_worker(chosen, machines):
        machine.is_exporting = True
    return Start(export.id, chosen.worker_id, "export", [], f"Starting on {chosen.name}.")


def _same_worker(one: Machine, machines: list[Machine]) -> list[Machine]:
    return [machine for machine in machines if machine.worker_id == one.worker_id]
