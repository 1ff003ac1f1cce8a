from typing import Any, Self

from django.db import models
from django.db.models import Q

from tuneyard.jobs.models.fleet import GpuType, ModelVersion, Region
from tuneyard.jobs.models.storage import Storage
from tuneyard.platform.models import Team, User


class Work(models.Model):
    """What a team queues and workers attempt: see `jobs.kinds`. Only `lifecycle.states` sets `status`."""

    class Status(models.TextChoices):
        VALIDATING = "validating"
        QUEUED = "queued"
        RUNNING = "running"
        PAUSED = "paused"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    ENDED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)
    SPEC_VERSION = 1
    NOUN: str
    """The name of the columns that point to it."""
    ID_PREFIXES: tuple[str, ...] = ()
    """The starts of its ids, where that is not its noun."""
    STEP_NAME = "step"
    """What its checkpoints count."""
    HAS_FILES = True
    HAS_WEBHOOKS = False
    LIVE_COLUMNS: tuple[str, ...] = ("last_event", "status", "phase")
    """What `history.feeds` reads of it several times a second."""

    team = models.ForeignKey(Team, models.PROTECT, related_name="%(class)ss")
    created_by = models.ForeignKey(User, models.PROTECT)
    name = models.CharField(max_length=200)
    idempotency_key = models.CharField(max_length=255, blank=True)
    request_sha256 = models.CharField(max_length=64)

    spec_version = models.PositiveSmallIntegerField(default=SPEC_VERSION)
    stored_spec = models.JSONField()
    model = models.ForeignKey(ModelVersion, models.PROTECT)
    # A fully tuned checkpoint or result whose weights stand in for the model's.
    base_weights = models.ForeignKey("jobs.Checkpoint", models.PROTECT, null=True, related_name="%(class)ss_based_on")
    region = models.ForeignKey(Region, models.PROTECT)
    storage = models.ForeignKey(Storage, models.PROTECT)

    status = models.CharField(max_length=16, choices=Status, default=Status.VALIDATING)
    phase = models.CharField(max_length=32, blank=True)
    waiting_reason = models.TextField(blank=True)
    not_before = models.DateTimeField(null=True)
    failure_count = models.PositiveSmallIntegerField(default=0)
    error = models.JSONField(null=True)
    last_event = models.BigIntegerField(default=0)
    # Whether the surplus files of ended work are deleted. The periodic clean-up checks this in case a message was lost.
    is_tidy = models.BooleanField(default=False)

    created_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True
        indexes = [
            models.Index(fields=["team", "-created_at", "-id"]),
            models.Index(fields=["status", "created_at"]),
            models.Index(fields=["status"], condition=Q(is_tidy=False), name="untidy_%(class)ss"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["team", "idempotency_key"],
                condition=~Q(idempotency_key=""),
                name="one_%(class)s_an_idempotency_key",
            )
        ]

    def __str__(self) -> str:
        return self.name

    def called(self) -> str:
        """In messages."""
        return self.NOUN

    @property
    def kind_name(self) -> str:
        """Its module in `jobs.kinds`."""
        return self.NOUN

    @property
    def devices_in_words(self) -> str:
        return ""

    @property
    def has_ended(self) -> bool:
        return self.status in self.ENDED

    @property
    def is_resumable(self) -> bool:
        """It has failed in a way that its user may have it try again."""
        return self.status == self.Status.FAILED and bool(self.error and self.error.get("resumable"))

    @property
    def prefix(self) -> str:
        return f"{self.storage.prefix}/{self.NOUN}s/{self.pk}"

    @property
    def row(self) -> models.QuerySet[Self]:
        """For updating some columns without writing back the others."""
        return type(self)._default_manager.filter(pk=self.pk)

    @classmethod
    def fields_on_entering(cls, status: Status) -> dict[str, Any]:
        return {"phase": "", "waiting_reason": "", "is_tidy": False}

    def fields_kept_for_resuming(self) -> dict[str, Any] | None:
        """What it must keep through a failure, so that a user can resume it. None if nobody can."""
        return None


class GpuWork(Work):
    """Work that waits for devices, and counts against its team's quota while it holds them."""

    class Priority(models.IntegerChoices):
        CHAT = -2
        """Of a host that only answers chats. It gives way to any job."""
        LOW = -1
        NORMAL = 0
        HIGH = 1

    gpu_type = models.ForeignKey(GpuType, models.PROTECT)
    # On each machine.
    gpus = models.PositiveSmallIntegerField()
    machines = models.PositiveSmallIntegerField(default=1)
    priority = models.SmallIntegerField(choices=Priority, default=Priority.NORMAL)
    preemptible = models.BooleanField(default=False)

    class Meta(Work.Meta):
        abstract = True

    @property
    def all_gpus(self) -> int:
        return self.gpus * self.machines

    @property
    def devices(self) -> str:
        return f"{self.machines} machines of " * (self.machines > 1) + f"{self.gpus} × {self.gpu_type_id}"

    @property
    def devices_in_words(self) -> str:
        return f" with {self.devices}"
