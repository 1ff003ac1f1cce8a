"""What every kind of work leaves behind: attempts, committed files and events."""

from django.db import models
from django.db.models import Q
from django.utils import timezone

from tuneyard.jobs.models.exports import Export
from tuneyard.jobs.models.fleet import Worker
from tuneyard.jobs.models.hosts import Host
from tuneyard.jobs.models.jobs import Job
from tuneyard.platform.models import id_field
from tuneyard.spec.manifest import Manifest, manifest_folder

AnyWork = Job | Export | Host


def kind_of(work_id: str) -> type[Job] | type[Export] | type[Host]:
    return Export if work_id.startswith(Export.NOUN) else Host if work_id.startswith(Host.NOUN) else Job


class OfWork(models.Model):
    """A row that belongs to one job, one export or one host."""

    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="%(class)ss")
    export = models.ForeignKey(Export, models.CASCADE, null=True, related_name="%(class)ss")
    host = models.ForeignKey(Host, models.CASCADE, null=True, related_name="%(class)ss")

    class Meta:
        abstract = True
        constraints = [
            models.CheckConstraint(
                condition=Q(job__isnull=False, export=None, host=None)
                | Q(job=None, export__isnull=False, host=None)
                | Q(job=None, export=None, host__isnull=False),
                name="one_owner_a_%(class)s",
            )
        ]

    @property
    def work(self) -> AnyWork:
        work = self.job or self.export or self.host
        assert work is not None
        return work

    @property
    def work_id(self) -> str:
        return self.job_id or self.export_id or self.host_id or ""


class Attempt(OfWork):
    """One worker's try at some work, under a lease. It is live until `ended_at` is set."""

    class Outcome(models.TextChoices):
        SUCCEEDED = "succeeded"
        STOPPED = "stopped"
        FAILED = "failed"
        LOST = "lost"

    id = id_field("attempt")
    kind = models.CharField(max_length=16)
    worker = models.ForeignKey(Worker, models.PROTECT, related_name="attempts")
    devices = models.JSONField(default=list)
    order = models.CharField(max_length=16, blank=True)
    lease_expires_at = models.DateTimeField()
    last_event = models.BigIntegerField(default=0)
    outcome = models.CharField(max_length=16, choices=Outcome, blank=True)
    failure = models.JSONField(null=True)

    created_at = models.DateTimeField(auto_now_add=True)
    accepted_at = models.DateTimeField(null=True)
    # When it got its devices, which on a cluster may be days after it was accepted.
    started_at = models.DateTimeField(null=True)
    reported_at = models.DateTimeField(null=True)
    devices_released_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            *OfWork.Meta.constraints,
            models.UniqueConstraint(fields=["job"], condition=Q(ended_at=None), name="one_live_attempt_a_job"),
            models.UniqueConstraint(fields=["export"], condition=Q(ended_at=None), name="one_live_attempt_an_export"),
            models.UniqueConstraint(fields=["host"], condition=Q(ended_at=None), name="one_live_attempt_a_host"),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def only_prepares(self) -> bool:
        """Its work stays queued meanwhile, and it stores nothing."""
        return self.kind == "fetch"

    @property
    def prefix(self) -> str:
        return f"{self.work.prefix}/{self.id}"


class Checkpoint(OfWork):
    """A committed manifest. A job's result, and an export's files, are one of kind `result`."""

    # By attempt first, since a job that fell back past a damaged checkpoint saves lower steps again.
    NEWEST_FIRST = ("-attempt__created_at", "-step")

    id = id_field("ckpt")
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="checkpoints")
    kind = models.CharField(max_length=16)
    step = models.PositiveIntegerField()
    stored_manifest = models.JSONField()
    size = models.BigIntegerField()
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            *OfWork.Meta.constraints,
            models.UniqueConstraint(fields=["attempt", "kind", "step"], name="one_commit_a_checkpoint"),
        ]

    def __str__(self) -> str:
        return f"{self.kind} at step {self.step}"

    @property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(self.stored_manifest)

    @property
    def prefix(self) -> str:
        return f"{self.work.prefix}/{self.attempt_id}/{manifest_folder(self.kind, self.step)}"


class Event(OfWork):
    """Numbered within its work in commit order, so that a number is a safe place to resume a stream from."""

    number = models.BigIntegerField()
    time = models.DateTimeField(default=timezone.now)
    type = models.CharField(max_length=32)
    data = models.JSONField()

    class Meta:
        constraints = [
            *OfWork.Meta.constraints,
            models.UniqueConstraint(fields=["job", "number"], name="one_event_a_number"),
            models.UniqueConstraint(fields=["export", "number"], name="one_export_event_a_number"),
            models.UniqueConstraint(fields=["host", "number"], name="one_host_event_a_number"),
        ]
        indexes = [models.Index(fields=["job", "type", "number"])]

    def __str__(self) -> str:
        return f"{self.type} {self.number}"
