import math

from django.db import models

from tuneyard.jobs.models.claims import Validated
from tuneyard.jobs.models.storage import Storage
from tuneyard.platform.models import Team, User, id_field
from tuneyard.spec.dataset import DataReport, Problem


class _Undeleted(models.Manager["Dataset"]):
    def get_queryset(self) -> models.QuerySet["Dataset"]:
        return super().get_queryset().exclude(status=Dataset.Status.DELETED)


class Dataset(Validated):
    """A user's file, kept exactly as it came."""

    class Status(models.TextChoices):
        VALIDATING = "validating"
        READY = "ready"
        INVALID = "invalid"
        # A batch's file, which is not read as rows.
        STORED = "stored"
        # Only its name, hashes and counts are left, and only the jobs that used it still reach the row.
        DELETED = "deleted"

    class Purpose(models.TextChoices):
        """In OpenAI's words."""

        ROWS = "fine-tune"
        BATCH = "batch"
        BATCH_OUTPUT = "batch_output"

    id = id_field("data")
    purpose = models.CharField(max_length=16, choices=Purpose, default=Purpose.ROWS)
    made_by = models.ForeignKey("Generation", models.SET_NULL, null=True, related_name="outputs")
    team = models.ForeignKey(Team, models.PROTECT, related_name="datasets")
    created_by = models.ForeignKey(User, models.PROTECT)
    storage = models.ForeignKey(Storage, models.PROTECT)
    name = models.CharField(max_length=200)
    status = models.CharField(max_length=16, choices=Status, default=Status.VALIDATING)
    waiting_reason = models.TextField(blank=True)
    # Empty until the file is in storage: the validating task fetches or writes one that was not uploaded.
    size = models.BigIntegerField(null=True)
    sha256 = models.CharField(max_length=64, blank=True)
    hub = models.JSONField(null=True)
    hub_revision = models.CharField(max_length=64, blank=True, default="")
    # Where it was imported from, as it may be shown. A whole https address is kept only until it has been fetched.
    url = models.TextField(blank=True, default="")
    encrypted_url = models.TextField(blank=True, default="")
    copied_from = models.ForeignKey("self", models.SET_NULL, null=True, related_name="copies")
    options = models.JSONField(default=dict)
    skip_bad_rows = models.BooleanField(default=False)
    reading = models.ForeignKey("Reading", models.SET_NULL, null=True, related_name="+")
    # Why there is no reading, when the file could not be fetched or read at all.
    failure = models.TextField(blank=True)
    idempotency_key = models.CharField(max_length=255, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    # It is deleted then, or as soon after as no job needs it.
    expires_at = models.DateTimeField(null=True, db_index=True)

    objects = _Undeleted()
    with_deleted = models.Manager["Dataset"]()

    class Meta:
        indexes = [models.Index(fields=["team", "-created_at"]), models.Index(fields=["status", "claim_due_at"])]
        constraints = [
            models.UniqueConstraint(
                fields=["team", "idempotency_key"],
                condition=~models.Q(idempotency_key="") & ~models.Q(status="deleted"),
                name="one_dataset_an_idempotency_key",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def prefix(self) -> str:
        return f"{self.storage.prefix}/datasets/{self.id}"

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    @property
    def report(self) -> DataReport:
        if self.reading is not None:
            return self.reading.report
        return DataReport(problems=[Problem(level="error", message=self.failure)] if self.failure else [])


class Reading(models.Model):
    """A dataset's canonical rows under one set of read options. It never changes, so jobs can be pinned to it."""

    # Raise it when files would be read otherwise than before. New jobs then have them read again.
    FORMAT_VERSION = 2

    id = id_field("rows")
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="readings")
    format_version = models.PositiveSmallIntegerField(default=FORMAT_VERSION)
    options = models.JSONField()
    stored_report = models.JSONField()
    size = models.BigIntegerField(default=0)
    sha256 = models.CharField(max_length=64)
    # Of its file of images, by which a worker checks its download.
    images_size = models.BigIntegerField(default=0)
    images_sha256 = models.CharField(max_length=64, default="")
    created_at = models.DateTimeField(auto_now_add=True)

    def key(self, name: str) -> str:
        return self.dataset.key(f"{self.id}/{name}")

    @property
    def is_outdated(self) -> bool:
        return self.format_version < self.FORMAT_VERSION

    @property
    def report(self) -> DataReport:
        return DataReport.model_validate(self.stored_report)


class Tokenization(models.Model):
    """A reading's token file for one tokenizer and length, shared by every job that needs the same."""

    id = id_field("tokens")
    reading = models.ForeignKey(Reading, models.CASCADE, related_name="tokenizations")
    cache_key = models.CharField(max_length=128)
    size = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def prefix(self) -> str:
        return self.reading.key(self.id)

    @property
    def key(self) -> str:
        return f"{self.prefix}/tokens.arrow"


class Upload(models.Model):
    """A file that is arriving in parts. Completing it creates the dataset whose id it reserved."""

    id = id_field("upload")
    team = models.ForeignKey(Team, models.PROTECT, related_name="uploads")
    storage = models.ForeignKey(Storage, models.PROTECT)
    dataset_id = models.CharField(max_length=32)
    name = models.CharField(max_length=200)
    size = models.BigIntegerField()
    part_size = models.BigIntegerField()
    store_upload_id = models.TextField()
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @property
    def prefix(self) -> str:
        return Dataset(id=self.dataset_id, storage=self.storage).prefix

    @property
    def key(self) -> str:
        return f"{self.prefix}/original"

    @property
    def part_count(self) -> int:
        return max(1, math.ceil(self.size / self.part_size))


class UploadPart(models.Model):
    upload = models.ForeignKey(Upload, models.CASCADE, related_name="parts")
    number = models.PositiveIntegerField()
    etag = models.CharField(max_length=200)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["upload", "number"], name="one_row_a_part")]


class UnorderedUpload(models.Model):
    """A file that is arriving in parts of any size, whose order is told only at the end. OpenAI's uploads are so."""

    class Status(models.TextChoices):
        PENDING = "pending"
        COMPLETED = "completed"
        CANCELLED = "cancelled"
        EXPIRED = "expired"

    id = id_field("upload")
    team = models.ForeignKey(Team, models.PROTECT, related_name="unordered_uploads")
    storage = models.ForeignKey(Storage, models.PROTECT)
    name = models.CharField(max_length=200)
    size = models.BigIntegerField()
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    # For the dataset: a `jobs.datasets.create.ReadSettings`, its purpose, and how long it is to be kept.
    read_settings = models.JSONField()
    purpose = models.CharField(max_length=16, choices=Dataset.Purpose, default=Dataset.Purpose.ROWS)
    dataset_lifetime = models.DurationField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.name

    @property
    def prefix(self) -> str:
        return f"{self.storage.prefix}/uploads/{self.id}"


class UnorderedPart(models.Model):
    id = id_field("part")
    upload = models.ForeignKey(UnorderedUpload, models.CASCADE, related_name="parts")
    size = models.BigIntegerField()
    sha256 = models.CharField(max_length=64)
    created_at = models.DateTimeField(auto_now_add=True)

    @property
    def key(self) -> str:
        """By content, so that a part that is sent again takes no more room."""
        return f"{self.upload.prefix}/{self.sha256}"
