"""A host: a base model that stays loaded for a team's interactive runs and chats."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.attempts import credentials
from tuneyard.jobs.endpoints import warm
from tuneyard.jobs.interactive import hosts, operations
from tuneyard.jobs.kinds.base import Kind
from tuneyard.jobs.models import Attempt, Host, Operation, Storage
from tuneyard.jobs.models.attempts import SAVES
from tuneyard.jobs.scheduling.entries import QueuedJob
from tuneyard.spec import events as reported
from tuneyard.spec.interactive import HostTask
from tuneyard.spec.worker import CPU, Assignment, ModelRef


class HostKind(Kind[Host]):
    model = Host
    attempt_kind = "host"
    is_service = True

    def queue_columns(self) -> Sequence[Any]:
        return *super().queue_columns(), "is_warm"

    def queue_entry(
        self, id: str, region: str, model: ModelRef, not_before: datetime | None, columns: Sequence[Any]
    ) -> QueuedJob:
        entry = super().queue_entry(id, region, model, not_before, columns[:-1])
        assert isinstance(entry, QueuedJob)
        entry.is_warm = columns[-1]
        return entry

    def add_task(self, assignment: Assignment, work: Host) -> None:
        model = credentials.base_model(assignment, work)
        assignment.task = HostTask(model_name=work.model.name, cpu=work.gpu_type_id == CPU, **model)

    def apply_events(self, received: dict[Host, list[reported.Event]]) -> None:
        for host, sent in received.items():
            hosts.apply_events(host, sent)

    def upload_destination(self, attempt: Attempt, path: str) -> tuple[Storage, str]:
        """A host may write only the saves that it has been asked for, each under its own run's prefix."""
        top, checkpoint_id, name = [*path.split("/", 2), "", ""][:3]
        asked = operations.pending(host=attempt.host_id, delivery__isnull=False, kind__in=Operation.SAVES)
        save = asked.select_related("run__job__storage__bucket").filter(weights_id=checkpoint_id).first()
        if top != SAVES or not name or save is None or save.run is None:
            raise ConflictError(f"No save of this host's is waiting for {path}. Its run may have been cancelled.")
        return save.run.job.storage, f"{save.run.job.prefix}/{path}"

    def on_attempt_end(self, work: Host, attempt: Attempt) -> None:
        was_warm, key = work.is_warm, work.idempotency_key
        hosts.attempt_ended(work, attempt)
        if was_warm and work.has_ended:
            warm.replace(work.team_id, key)

    def kept_in(self, storage: Storage) -> QuerySet[Host]:
        return Host.objects.none()

    def release(self, storage: Storage) -> None:
        Operation.objects.filter(storage=storage).exclude(ended_at=None).delete()
        live = Attempt.objects.filter(ended_at=None).exclude(host=None).values("host")
        Host.objects.filter(storage=storage, status__in=Host.ENDED).exclude(pk__in=live).delete()


KIND = HostKind()
