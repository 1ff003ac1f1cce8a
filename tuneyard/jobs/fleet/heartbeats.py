"""A worker's heartbeats. Each says what the worker has and runs, and is answered with what it should start or stop."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import OuterRef, Subquery
from django.utils import timezone

from tuneyard.common.errors import ConflictError, NotFoundError
from tuneyard.jobs.attempts import lifecycle
from tuneyard.jobs.history import events
from tuneyard.jobs.models import WORK_MODELS, Attempt, Checkpoint, Job, ModelVersion, Work, Worker
from tuneyard.platform.batching import update_rows
from tuneyard.spec.worker import WorkerReply, WorkerState


@dataclass(frozen=True)
class Heartbeat:
    worker_id: str
    token_id: str
    state: WorkerState
    arrived_at: datetime


def record(batch: list[Heartbeat]) -> list[WorkerReply | None]:
    """By the rules of `platform.batching.Batcher`."""
    is_alone = len(batch) == 1
    taken: dict[str, Heartbeat] = {}
    with transaction.atomic():
        rows = Worker.objects.select_for_update(skip_locked=not is_alone, no_key=True)
        workers = rows.only("token", "instance", "devices", "model_keys").in_bulk([beat.worker_id for beat in batch])
        for beat in batch:
            worker = workers.get(beat.worker_id)
            if worker is None or worker.token_id != beat.token_id:
                if is_alone:
                    raise NotFoundError("No worker with this id has registered with this token. Register again.")
            elif worker.instance == beat.state.instance:
                taken.setdefault(worker.id, beat)
            elif is_alone:
                message = f"Another worker has registered as {worker.name}. Give each machine its own --name."
                raise ConflictError(message, code="worker_replaced")
        update_rows(Worker, {id: _changes(workers[id], beat.state) for id, beat in taken.items()})
    # After the commit, because ending an attempt locks its work first and its worker second.
    replies = dict(zip(taken, reconcile(list(taken.values()), may_wait=is_alone), strict=True))
    return [replies[beat.worker_id] if taken.get(beat.worker_id) is beat else None for beat in batch]


def _changes(worker: Worker, state: WorkerState) -> dict[str, Any]:
    occupied = {device.index for device in state.devices if device.occupied}
    lists = {
        "devices": [device | {"occupied": device["index"] in occupied} for device in worker.devices],
        "model_keys": [model.key for model in state.models],
    }
    return {
        **{name: value for name, value in lists.items() if value != getattr(worker, name)},
        "ram_gib": state.ram_gib,
        "free_ram_gib": state.free_ram_gib,
        "has_llama_cpp": state.has_llama_cpp,
        "last_seen_at": None if state.stopping else timezone.now(),
        "forgotten": False,
    }


def reconcile(beats: list[Heartbeat], *, may_wait: bool = True) -> list[WorkerReply | None]:
    """Compare what each worker runs with the attempts that it has been given.

    Ending a lost attempt waits for its work's lock. Without `may_wait`, a worker that has lost one gets no reply.
    """
    attempts = Attempt.objects.filter(worker__in=[beat.worker_id for beat in beats], ended_at=None)
    live = defaultdict(list)
    for attempt in attempts.only("worker", "accepted_at", "reported_at", *(model.NOUN for model in WORK_MODELS)):
        live[attempt.worker_id].append(attempt)
    described = set(ModelVersion.objects.filter(source="folder").values_list("name", "revision"))
    return [_reconcile(beat, live[beat.worker_id], described, may_wait) for beat in beats]


def _why_lost(attempt: Attempt, beat: Heartbeat) -> str | None:
    # A heartbeat that waited out an outage knows nothing of an attempt that has begun to report meanwhile.
    if attempt.reported_at and attempt.reported_at <= beat.arrived_at and attempt.id not in beat.state.running:
        return f"Its supervisor on {attempt.worker.name} died, or the worker was restarted."
    if attempt.accepted_at is None and beat.state.stopping:
        return f"{attempt.worker.name} stopped before it took the work."
    return None


def _reconcile(
    beat: Heartbeat, live: list[Attempt], described: set[tuple[str, str]], may_wait: bool
) -> WorkerReply | None:
    state, running = beat.state, set()
    for attempt in live:
        if not (why := _why_lost(attempt, beat)):
            running.add(attempt.work_id)
        elif may_wait:
            lifecycle.lose(attempt, why)
        else:
            return None
    folders = [model for model in state.models if model.source == "folder"]
    return WorkerReply(
        worker_id=beat.worker_id,
        heartbeat_seconds=settings.HEARTBEAT_SECONDS,
        assignments=[attempt.id for attempt in live if attempt.reported_at is None],
        stale=sorted(set(state.running) - {attempt.id for attempt in live}),
        forget=_needless_checkpoints(beat.worker_id, set(state.kept) - running),
        unknown_models=[model for model in folders if (model.name, model.revision) not in described],
    )


def _needless_checkpoints(worker_id: str, job_ids: set[str]) -> list[str]:
    """The jobs whose local checkpoints the worker can delete: they have ended, or have since saved elsewhere."""
    if not job_ids:
        return []
    newest = Checkpoint.objects.filter(job=OuterRef("pk")).order_by(*Checkpoint.NEWEST_FIRST)
    pending = Job.objects.filter(pk__in=events.storable(list(job_ids))).exclude(status__in=Work.ENDED)
    saved_on = pending.annotate(saver=Subquery(newest.values("attempt__worker")[:1])).values_list("pk", "saver")
    return sorted(job_ids - {job_id for job_id, saver in saved_on if saver == worker_id})
