"""Putting an operation in a host's queue, once however often it is asked for, and making the host if need be."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from django.db import IntegrityError, transaction
from django.db.models import Count, Sum
from django.utils import timezone
from pydantic_core import PydanticSerializationError

from tuneyard.common.errors import UserError
from tuneyard.common.sizes import size_text
from tuneyard.jobs.history import events
from tuneyard.jobs.interactive import hosts, operations, payloads, placement
from tuneyard.jobs.models import Checkpoint, Host, Job, ModelVersion, Operation
from tuneyard.jobs.quotas import limits
from tuneyard.platform.models import Team
from tuneyard.spec import interactive

MAX_PENDING = 4096
MAX_PENDING_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Base:
    """What a host keeps loaded, for whom and where."""

    team_id: str
    user_id: int
    model_id: int
    base_weights_id: str | None
    region_id: str
    storage_id: str

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.team_id, job.created_by_id, job.model_id, job.base_weights_id, job.region_id, job.storage_id)

    @property
    def key(self) -> str:
        return f"{self.region_id} {self.model_id} {self.base_weights_id or ''}"


def lock_host(base: Base) -> Host | None:
    """Lock the team's host. With none, lock the team, so that no host appears while the caller locks a run."""
    locking = Host.objects.select_for_update().only("version", "priority", "is_loaded", "is_warm")
    locking = locking.filter(team=base.team_id, idempotency_key=base.key)
    if host := locking.first():
        return host
    Team.objects.select_for_update(no_key=True).get(pk=base.team_id)
    return locking.first()


def make_host(base: Base) -> Host:
    """After `lock_host` has found none. Raises `UserError` if it could never run."""
    model = ModelVersion.objects.get(pk=base.model_id)
    if base.base_weights_id and not Checkpoint.objects.filter(pk=base.base_weights_id).exists():
        raise UserError("The fully tuned weights that this needs have been deleted. Choose others.")
    host = Host(
        team_id=base.team_id,
        created_by_id=base.user_id,
        name=model.name,
        idempotency_key=base.key,
        stored_spec={},
        model=model,
        base_weights_id=base.base_weights_id,
        region_id=base.region_id,
        storage_id=base.storage_id,
        status=Host.Status.QUEUED,
        gpu_type_id=placement.choose_gpu_type(model, base.region_id),
        gpus=1,
        priority=Host.Priority.CHAT,
        preemptible=True,
    )
    limits.require_allowed(host)
    limits.require_hours(base.team_id)
    host.save(force_insert=True)
    return host


def earlier(team_id: str, key: str) -> Operation | None:
    return Operation.objects.filter(team=team_id, key=_digest(key)).first() if key else None


def submit(
    operation: Operation, request: interactive.Operation, key: str, place: Callable[[Operation], None]
) -> Operation:
    """`place` runs in the transaction: it takes the locks, checks what it must, and calls `enqueue`."""
    try:
        text = request.model_dump_json()
    except PydanticSerializationError:
        raise UserError("A text in the request holds half of a surrogate pair. Remove it.") from None
    # For a small request, the constraint alone finds a repeat more cheaply.
    if len(text) > payloads.INLINE_BYTES and (first := earlier(operation.team_id, key)):
        return first
    operation.key, operation.request_bytes = _digest(key) if key else "", len(text)
    operation.note, operation.details = events.storable(operation.note), events.storable(operation.details)
    try:
        _require_queue_space(operation.team_id, len(text))
        with payloads.written(operation, text) as payload, transaction.atomic():
            operation.request = payload.column
            payload.keep()
            place(operation)
    except (IntegrityError, UserError, operations.QueueFullError):
        # This may be a repeat, which failed only because its first try succeeded.
        if first := earlier(operation.team_id, key):
            return first
        raise
    return operation


def enqueue(operation: Operation, host: Host | None) -> None:
    """`host` is None if the run is paused, or if the caller is about to end the operation."""
    operation.host = host
    operation.save(force_insert=True)
    if host:
        if operation.run_id:
            hosts.set_priority(host, trains=True)
        operations.wake_supervisor(host, used_at=timezone.now())


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _require_queue_space(team_id: str, size: int) -> None:
    queued = operations.pending(team=team_id).aggregate(count=Count("pk"), size=Sum("request_bytes", default=0))
    if queued["count"] >= MAX_PENDING or queued["size"] + size > MAX_PENDING_BYTES:
        what = f"Your team has {queued['count']:,} calls waiting, with {size_text(queued['size'])} of data"
        raise operations.QueueFullError(f"{what}, which is the most. Wait for some results before you send more.")
