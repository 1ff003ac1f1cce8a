from datetime import datetime, timedelta

from django.conf import settings
from django.db import models
from django.utils import timezone

from tuneyard.platform.models import Secret, User, id_field
from tuneyard.spec.worker import CPU, ModelRef


class Region(models.Model):
    name = models.SlugField(primary_key=True, help_text="What job specs and `tuneyard worker --region` call it.")
    bucket = models.ForeignKey(
        "Bucket",
        models.PROTECT,
        null=True,
        blank=True,
        limit_choices_to={"team": None},
        help_text="The region's own store, on which any team can make a storage.",
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class GpuType(models.Model):
    name = models.CharField(primary_key=True, max_length=100, help_text="A word of the card's name, such as H100.")
    memory_gib = models.FloatField("memory (GiB)", help_text="Of one card. 0 for the CPU, where it is the machine's.")

    class Meta:
        ordering = ["-memory_gib", "name"]
        verbose_name = "GPU type"

    def __str__(self) -> str:
        return self.name

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU


class WorkerToken(models.Model):
    id = id_field("wtok")
    name = models.CharField(max_length=100)
    token_hash = models.CharField(max_length=64, unique=True, editable=False)
    revoked = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name


def online_since(now: datetime | None = None) -> datetime:
    """A worker last seen before this gets no new work. Its attempts have their own, longer, leases."""
    return (now or timezone.now()) - timedelta(seconds=max(15, 5 * settings.HEARTBEAT_SECONDS))


class Worker(models.Model):
    id = id_field("worker")
    name = models.CharField(max_length=200, unique=True)
    token = models.ForeignKey(WorkerToken, models.PROTECT)
    instance = models.CharField(max_length=200)
    region = models.ForeignKey(Region, models.PROTECT)
    launcher = models.CharField(max_length=16, default="local")
    # Empty for one that takes no part in jobs on several machines.
    network = models.CharField(max_length=200, blank=True)
    # Each is a `spec.worker.Device` with its `gpu_type` added.
    devices = models.JSONField(default=list)
    model_keys = models.JSONField(default=list)
    # The machine's own, which is what an export uses.
    ram_gib = models.FloatField("RAM (GiB)", default=0)
    free_ram_gib = models.FloatField("free RAM (GiB)", default=0)
    has_llama_cpp = models.BooleanField("has llama.cpp", default=False)
    last_seen_at = models.DateTimeField(null=True)
    draining = models.BooleanField(default=False)
    # The row stays, since attempts name it. It is listed again if the worker comes back.
    forgotten = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name

    @property
    def online(self) -> bool:
        return self.last_seen_at is not None and self.last_seen_at > online_since() and not self.token.revoked

    @property
    def is_cluster(self) -> bool:
        """Its devices are rights to ask Slurm for one."""
        return self.launcher == "slurm"


class ModelVersion(models.Model):
    """One revision of a base model, as a job is pinned to it."""

    source = models.CharField(max_length=16)
    name = models.CharField(max_length=200)
    revision = models.CharField(max_length=200)
    restricted = models.BooleanField(default=False)
    parameters = models.BigIntegerField()
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "name", "revision"], name="one_row_a_model_revision")]

    def __str__(self) -> str:
        return self.ref.key

    @property
    def ref(self) -> ModelRef:
        return ModelRef.model_validate(self, from_attributes=True)

    def hub_token(self, user: User) -> str | None:
        """Only for a gated or private model: a public one must not depend on a token, or be shown one."""
        return user.secret(Secret.Kind.HUB) if self.restricted else None


class ModelDescription(models.Model):
    """A zip of a folder model's config and tokenizer, sent by a worker, since the server may not see the folder."""

    version = models.OneToOneField(ModelVersion, models.CASCADE, primary_key=True, related_name="description")
    archive = models.BinaryField()
