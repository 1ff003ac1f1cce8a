"""The fleet as one member may see it: another team's work shows only as busy, except to a site admin."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from django.db.models import QuerySet

from tuneyard.common.schema import Message
from tuneyard.jobs.models import WORK_MODELS, Attempt, Worker
from tuneyard.platform.models import Membership
from tuneyard.spec.worker import AttemptKind, Launcher


class WorkOnWorker(Message):
    id: str
    """The job's, the export's, the host's or the evaluation's."""
    kind: AttemptKind
    name: str
    team: str
    is_ours: bool
    devices: list[int]
    started_at: datetime | None


class WorkerDevice(Message):
    index: int
    gpu_type: str
    memory_gib: float
    status: Literal["free", "busy", "pending", "occupied", "unavailable"]
    """`pending` in Slurm's queue, `occupied` by someone else's process, `unavailable` if offline, drained or faulty."""
    work_id: str | None
    """Null where it is another team's."""
    fault: str | None = None
    """Why no job can use it, and the fix."""


class ListedWorker(Message):
    id: str
    name: str
    region: str
    launcher: Launcher
    network: str | None
    """Workers with the same one can train a job together."""
    status: Literal["online", "draining", "drained", "offline", "revoked"]
    last_seen_at: datetime | None
    devices: list[WorkerDevice]
    work: list[WorkOnWorker]
    """The caller's team's, or everyone's for a site admin."""


def workers() -> QuerySet[Worker]:
    return Worker.objects.filter(forgotten=False).select_related("token").order_by("name")


def describe(actor: Membership, rows: Iterable[Worker]) -> list[ListedWorker]:
    rows, live = list(rows), defaultdict(list)
    attempts = Attempt.objects.filter(worker__in=rows, ended_at=None).order_by("created_at")
    for attempt in attempts.select_related(*(f"{model.NOUN}__team" for model in WORK_MODELS)):
        live[attempt.worker_id].append(attempt)
    return [_describe(actor, worker, live[worker.id]) for worker in rows]


def _describe(actor: Membership, worker: Worker, live: list[Attempt]) -> ListedWorker:
    visible = [item for item in live if actor.user.is_superuser or item.work.team_id == actor.team_id]
    holder = {index: item for item in live if item.devices_released_at is None for index in item.devices}
    devices = []
    for device in worker.devices:
        if attempt := holder.get(device["index"]):
            status = "pending" if worker.is_cluster and attempt.started_at is None else "busy"
        elif not worker.online or worker.draining or device.get("fault"):
            status = "unavailable"
        else:
            status = "occupied" if device["occupied"] else "free"
        work_id = attempt.work_id if attempt and attempt in visible else None
        devices.append(WorkerDevice.model_validate(device | {"status": status, "work_id": work_id}))
    work: list[dict[str, object]] = [
        {"id": item.work_id, "kind": item.kind, "name": item.work.name, "team": item.work.team.name}
        | {"is_ours": item.work.team_id == actor.team_id, "started_at": item.started_at}
        | {"devices": [] if item.devices_released_at else item.devices}
        for item in visible
    ]
    facts = {name: getattr(worker, name) for name in ("id", "name", "launcher", "last_seen_at")}
    state = {"region": worker.region_id, "status": _status(worker, live), "devices": devices, "work": work}
    return ListedWorker.model_validate(facts | state | {"network": worker.network or None})


def _status(worker: Worker, live: list[Attempt]) -> str:
    if not worker.online:
        return "revoked" if worker.token.revoked else "offline"
    if worker.draining:
        return "draining" if live else "drained"
    return "online"
