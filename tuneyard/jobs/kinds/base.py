"""What shared code may ask of a kind of work, with the answers that suit most kinds."""

from collections.abc import Sequence
from datetime import datetime
from math import inf
from typing import Any, Generic, TypeVar

from django.db.models import FloatField, QuerySet, Value

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, GpuWork, Storage, Work
from tuneyard.jobs.scheduling.entries import QueuedExport, QueuedJob
from tuneyard.platform.models import Membership
from tuneyard.spec.events import Event
from tuneyard.spec.manifest import Manifest
from tuneyard.spec.worker import Assignment, AttemptKind, ModelRef

W = TypeVar("W", bound=AnyWork)


class Kind(Generic[W]):
    model: type[W]
    attempt_kind: AttemptKind
    is_service = False
    """It answers calls until it is idle. So it has no known end, may stop by itself, and never runs on a cluster."""
    report_columns: Sequence[str] = ()
    """The columns that `apply_events` reads. Default: all."""
    always_has_result = True
    """Once it has succeeded, unless the result was deleted."""

    def rows(self) -> QuerySet[W]:
        return self.model._default_manager.all()  # type: ignore[return-value]

    # What users ask for. `lifecycle.actions` checks that they may.

    def cancel(self, work_id: str) -> None:
        states.cancel(work_id)

    def pause(self, work_id: str) -> None:
        raise ConflictError(f"This {self.model.NOUN} cannot be paused. Cancel it instead.")

    def resume(self, work_id: str) -> None:
        raise ConflictError(f"This {self.model.NOUN} cannot be resumed. Start a new one.")

    def delete_checkpoint(self, actor: Membership, checkpoint: Checkpoint) -> None:
        raise ConflictError(f"These files belong to {checkpoint.work_id}. Delete that instead.")

    def delete_model(self, actor: Membership, weights: Checkpoint) -> None:
        """Make these weights unavailable for chats, and keep the history."""
        self.delete_checkpoint(actor, weights)

    # The queue. The scheduler reads bare columns, since model instances are too slow for a long queue.

    def queue_columns(self) -> Sequence[Any]:
        """What `queue_entry` needs beyond the columns that every kind has. This default is for `GpuWork`."""
        return "team", "gpu_type", "gpus", "machines", "priority", "preemptible", self.seconds_needed()

    def queue_entry(
        self, id: str, region: str, model: ModelRef, not_before: datetime | None, columns: Sequence[Any]
    ) -> QueuedJob | QueuedExport:
        team, gpu_type, gpus, machines, priority, preemptible, seconds = columns
        preemptible |= priority == GpuWork.Priority.CHAT
        entry = QueuedJob(id, team, region, gpu_type, gpus, model, priority, preemptible, self.attempt_kind, machines)
        entry.is_service, entry.not_before = self.is_service, not_before
        entry.seconds = inf if seconds is None else max(0, seconds)
        return entry

    def seconds_needed(self) -> Any:
        """An SQL expression for how long queued work will run. Null where that is unknown."""
        return self.seconds_left("")

    def seconds_left(self, path: str) -> Any:
        """The same for work that is running. `path` leads from the queried model to the work, as `job__` does."""
        return Value(None, FloatField())

    def queued_as(self, work_ids: list[str]) -> dict[str, str]:
        """For each, the id under which it waits in the queue."""
        return {id: id for id in work_ids}

    # Attempts.

    def add_task(self, assignment: Assignment, work: W) -> None:
        """Give an attempt its task, and the files and secrets that the task needs."""
        raise NotImplementedError

    def apply_events(self, received: dict[W, list[Event]]) -> None:
        """Store what attempts have reported. The caller holds each work's lock."""
        raise NotImplementedError

    def upload_destination(self, attempt: Attempt, path: str) -> tuple[Storage, str]:
        """The storage and the key for a file that the attempt uploads."""
        return attempt.work.storage, f"{attempt.prefix}/{path}"

    def on_commit(self, work: W, manifest: Manifest) -> None:
        """Called under the work's lock, when an attempt has stored a checkpoint or the result."""

    def on_attempt_end(self, work: W, attempt: Attempt) -> None:
        """Called under the work's lock, before the retry rule. If this ends the work, it must refresh `work`."""

    def on_success(self, work: W) -> None:
        """Called under the work's lock, when an attempt has ended with a result."""
        states.move(work.id, Work.Status.SUCCEEDED)

    # Clean-up.

    def forget_surplus(self, work: W) -> None:
        """Under the work's lock, delete the checkpoints' rows that nothing needs. The caller deletes their files."""
        if work.status == Work.Status.CANCELLED:
            work.checkpoints.all().delete()

    def jobs_to_tidy(self, work: W) -> set[str]:
        """The jobs whose checkpoints were kept only for this work, which has now ended."""
        return set()

    def kept_in(self, storage: Storage) -> QuerySet[W]:
        """What a user must delete before the storage can be removed."""
        return self.rows().filter(storage=storage)

    def release(self, storage: Storage) -> None:
        """Delete the rows that users never see, and that would keep the storage from being removed."""
