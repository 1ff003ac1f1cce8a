from django.db import models
from django.db.models import Q
from django.utils import timezone

from tuneyard.jobs.models.claims import Validated
from tuneyard.jobs.models.datasets import Dataset, Reading, Tokenization
from tuneyard.jobs.models.fleet import GpuType, ModelVersion, Region, Worker
from tuneyard.jobs.models.storage import Storage
from tuneyard.platform.models import Team, User, id_field
from tuneyard.spec.job import JobSpec
from tuneyard.spec.manifest import Manifest, manifest_folder


class Job(Validated):
    """`status` changes only in `jobs.states`."""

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

    id = id_field("job")
    team = models.ForeignKey(Team, models.PROTECT, related_name="jobs")
    created_by = models.ForeignKey(User, models.PROTECT)
    name = models.CharField(max_length=200)
    idempotency_key = models.CharField(max_length=255, blank=True)
    request_sha256 = models.CharField(max_length=64)

    spec_version = models.PositiveSmallIntegerField(default=SPEC_VERSION)
    stored_spec = models.JSONField()
    # Empty while the method waits on a dataset that is still being read; the spec is resolved when it is set.
    method = models.CharField(max_length=16, blank=True)
    model = models.ForeignKey(ModelVersion, models.PROTECT)
    region = models.ForeignKey(Region, models.PROTECT)
    gpu_type = models.ForeignKey(GpuType, models.PROTECT)
    gpus = models.PositiveSmallIntegerField()
    storage = models.ForeignKey(Storage, models.PROTECT)
    encrypted_wandb_key = models.TextField(blank=True)

    status = models.CharField(max_length=16, choices=Status, default=Status.VALIDATING)
    phase = models.CharField(max_length=32, blank=True)
    waiting_reason = models.TextField(blank=True)
    not_before = models.DateTimeField(null=True)
    failure_count = models.PositiveSmallIntegerField(default=0)
    step = models.PositiveIntegerField(default=0)
    total_steps = models.PositiveIntegerField(null=True)
    seconds_per_step = models.FloatField(null=True)
    latest_metrics = models.JSONField(default=dict)
    preflight = models.JSONField(null=True)
    evaluation = models.JSONField(null=True)
    error = models.JSONField(null=True)
    tracker_url = models.CharField(max_length=1000, blank=True)
    last_event = models.BigIntegerField(default=0)

    created_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["team", "-created_at"]), models.Index(fields=["status", "created_at"])]
        constraints = [
            models.UniqueConstraint(
                fields=["team", "idempotency_key"], condition=~Q(idempotency_key=""), name="one_job_an_idempotency_key"
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def spec(self) -> JobSpec:
        return JobSpec.model_validate(self.stored_spec)

    @property
    def has_ended(self) -> bool:
        return self.status in self.ENDED

    @property
    def seconds_left(self) -> float | None:
        """Of training. Nothing is known of how long the evaluation and the upload will take."""
        steps_left = (self.total_steps or 0) - self.step
        if self.status != self.Status.RUNNING or self.seconds_per_step is None or steps_left <= 0:
            return None
        return steps_left * self.seconds_per_step


class JobInput(models.Model):
    """A dataset as it was when the job was submitted."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="inputs")
    dataset = models.ForeignKey(Dataset, models.PROTECT, related_name="uses")
    for_evaluation = models.BooleanField(default=False)
    options = models.JSONField()
    skip_bad_rows = models.BooleanField()
    reading = models.ForeignKey(Reading, models.PROTECT, null=True)
    tokenization = models.ForeignKey(Tokenization, models.PROTECT, null=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"{self.dataset} in {self.job}"


class Attempt(models.Model):
    """One worker's try at a job, under a lease. It is live until `ended_at` is set."""

    class Outcome(models.TextChoices):
        SUCCEEDED = "succeeded"
        STOPPED = "stopped"
        FAILED = "failed"
        LOST = "lost"

    id = id_field("attempt")
    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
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
    reported_at = models.DateTimeField(null=True)
    devices_released_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["job"], condition=Q(ended_at=None), name="one_live_attempt_a_job")
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def prefix(self) -> str:
        return f"{self.job.storage.prefix}/jobs/{self.job_id}/{self.id}"


class Checkpoint(models.Model):
    """A committed manifest. The job's result is one of kind `result`."""

    id = id_field("ckpt")
    job = models.ForeignKey(Job, models.CASCADE, related_name="checkpoints")
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="checkpoints")
    kind = models.CharField(max_length=16)
    step = models.PositiveIntegerField()
    stored_manifest = models.JSONField()
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["attempt", "kind", "step"], name="one_commit_a_checkpoint")]

    def __str__(self) -> str:
        return f"{self.kind} at step {self.step}"

    @property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(self.stored_manifest)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files)

    @property
    def prefix(self) -> str:
        return f"{self.attempt.prefix}/{manifest_folder(self.kind, self.step)}"


class Event(models.Model):
    """Numbered within its job in commit order, so that a number is a safe place to resume a stream from."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events", db_index=False)
    number = models.BigIntegerField()
    time = models.DateTimeField(default=timezone.now)
    type = models.CharField(max_length=32)
    data = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "number"], name="one_event_a_number")]
        indexes = [models.Index(fields=["job", "type", "number"])]

    def __str__(self) -> str:
        return f"{self.type} {self.number}"
