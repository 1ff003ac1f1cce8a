"""What every kind of work leaves behind: attempts and committed files."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, get_args

from django.db import models
from django.db.models import Q

from tuneyard.jobs.models.exports import Export
from tuneyard.jobs.models.fleet import Worker
from tuneyard.jobs.models.generations import Generation
from tuneyard.jobs.models.hosts import Host
from tuneyard.jobs.models.jobs import Job
from tuneyard.jobs.models.work import GpuWork
from tuneyard.platform.models import id_field
from tuneyard.spec.manifest import Manifest, manifest_folder

AnyWork = Job | Export | Host | Generation
WORK_MODELS: tuple[type[AnyWork], ...] = get_args(AnyWork)
GPU_WORK_MODELS = [model for model in WORK_MODELS if issubclass(model, GpuWork)]
_BY_PREFIX = {prefix: model for model in WORK_MODELS for prefix in model.ID_PREFIXES or [model.NOUN]}
SAVES = "saves"
# An empty file in each folder that an attempt has committed.
COMMIT_MARK = ".committed"


def model_of(work_id: str) -> type[AnyWork]:
    return _BY_PREFIX.get(work_id.partition("_")[0], Job)


def by_model(work_ids: Iterable[str]) -> dict[type[AnyWork], list[str]]:
    grouped = defaultdict(list)
    for work_id in work_ids:
        grouped[model_of(work_id)].append(work_id)
    return grouped


def of_gpu_work(**filters: Any) -> Q:
    """For attempts: their work uses GPUs, and matches these filters."""
    each = (Q(**{f"{model.NOUN}__{name}": value for name, value in filters.items()}) for model in GPU_WORK_MODELS)
    return Q(*each, _connector=Q.OR)


def save_folder(checkpoint_id: str) -> str:
    """Under an interactive job's prefix."""
    return f"{SAVES}/{checkpoint_id}"


class OfWork(models.Model):
    """A row that belongs to one job, export, host or generation."""

    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="%(class)ss")
    export = models.ForeignKey(Export, models.CASCADE, null=True, related_name="%(class)ss")
    host = models.ForeignKey(Host, models.CASCADE, null=True, related_name="%(class)ss")
    generation = models.ForeignKey(Generation, models.CASCADE, null=True, related_name="%(class)ss")

    class Meta:
        abstract = True
        constraints = [
            models.CheckConstraint(
                condition=Q(job__isnull=False, export=None, host=None, generation=None)
                | Q(job=None, export__isnull=False, host=None, generation=None)
                | Q(job=None, export=None, host__isnull=False, generation=None)
                | Q(job=None, export=None, host=None, generation__isnull=False),
                name="one_owner_a_%(class)s",
            )
        ]

    @property
    def work(self) -> AnyWork:
        work = self.job or self.export or self.host or self.generation
        assert work is not None
        return work

    @property
    def work_id(self) -> str:
        return self.job_id or self.export_id or self.host_id or self.generation_id or ""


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
    # For an attempt with a row for each of several machines: see `jobs.attempts.members`.
    leader = models.ForeignKey("self", models.CASCADE, null=True, related_name="followers")
    machine = models.PositiveSmallIntegerField(default=0)
    machines = models.PositiveSmallIntegerField(default=1)
    contact = models.JSONField(null=True)
    # By folder, this member's part of each manifest that still lacks another's.
    stored_parts = models.JSONField(default=dict)
    order = models.CharField(max_length=16, blank=True)
    # Why the scheduler ordered a yield, as a sentence.
    order_reason = models.TextField(blank=True)
    # A reading of the clock in `jobs.attempts.leases`, and not a time of day.
    lease_expires_at = models.DateTimeField()
    last_event = models.BigIntegerField(default=0)
    outcome = models.CharField(max_length=16, choices=Outcome, blank=True)
    # One of `jobs.lifecycle.end_reasons.EndReason`.
    end_reason = models.CharField(max_length=32, blank=True)
    failure = models.JSONField(null=True)
    # Every folder that it has committed, also those whose checkpoints have been forgotten since.
    committed_folders = models.JSONField(default=list)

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
            models.UniqueConstraint(
                fields=["job", "machine"], condition=Q(ended_at=None), name="one_live_attempt_a_job"
            ),
            models.UniqueConstraint(fields=["export"], condition=Q(ended_at=None), name="one_live_attempt_an_export"),
            models.UniqueConstraint(fields=["host"], condition=Q(ended_at=None), name="one_live_attempt_a_host"),
            models.UniqueConstraint(
                fields=["generation"], condition=Q(ended_at=None), name="one_live_attempt_a_generation"
            ),
        ]
        indexes = [models.Index(fields=["worker"], condition=Q(ended_at=None), name="live_attempts")]

    @property
    def only_prepares(self) -> bool:
        """Its work stays queued meanwhile, and it stores nothing."""
        return self.kind == "fetch"

    @property
    def leading_id(self) -> str:
        return self.leader_id or self.id

    @property
    def prefix(self) -> str:
        return f"{self.work.prefix}/{self.leading_id}"


class Checkpoint(OfWork):
    """A committed manifest. A job's result, and an export's files, are one of kind `result`.

    What an interactive run saves has no attempt. Of those, one of kind `temporary` is in no list. The files
    that the server makes for a generation, of kind `inputs`, have none either.
    """

    class Purpose(models.TextChoices):
        """What an interactive run saved it for. Names are unique within a purpose."""

        STATE = "state"
        SAMPLER = "sampler"
        EXTERNAL = "external"

    # By attempt first, since a job that fell back past a damaged checkpoint saves lower steps again.
    NEWEST_FIRST = ("-attempt__created_at", "-step", "-created_at")

    id = id_field("ckpt")
    attempt = models.ForeignKey(Attempt, models.CASCADE, null=True, related_name="checkpoints")
    kind = models.CharField(max_length=16)
    step = models.PositiveIntegerField()
    stored_manifest = models.JSONField()
    size = models.BigIntegerField()
    created_at = models.DateTimeField(auto_now_add=True)

    name = models.CharField(max_length=200, blank=True)
    purpose = models.CharField(max_length=16, choices=Purpose, blank=True)
    # Saved when its run left a host, and kept until the run has a newer state.
    is_automatic = models.BooleanField(default=False)
    expires_at = models.DateTimeField(null=True, db_index=True)
    metadata = models.JSONField(default=dict)
    # For the result of a run that was closed while it was parked: the saved state whose files it shares.
    files_of = models.ForeignKey("self", models.RESTRICT, null=True, related_name="results_sharing")

    class Meta:
        constraints = [
            *OfWork.Meta.constraints,
            models.UniqueConstraint(fields=["attempt", "kind", "step"], name="one_commit_a_checkpoint"),
            models.UniqueConstraint(fields=["job", "purpose", "name"], condition=~Q(name=""), name="one_save_a_name"),
        ]

    @property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(self.stored_manifest)

    @property
    def prefix(self) -> str:
        if self.attempt_id is None:
            return f"{self.work.prefix}/{save_folder(self.files_of_id or self.id)}"
        return f"{self.work.prefix}/{self.attempt_id}/{manifest_folder(self.kind, self.step)}"
