from django.db import models

from tuneyard.jobs.models.datasets import Dataset
from tuneyard.spec.distillation import DistillationSpec, Yield


class Distillation(models.Model):
    """Where the rows of a teacher's dataset come from. Until it has its file, also how far the teacher has come."""

    dataset = models.OneToOneField(Dataset, models.CASCADE, primary_key=True, related_name="distillation")
    source = models.ForeignKey(Dataset, models.SET_NULL, null=True, related_name="distillations_from")
    source_name = models.CharField(max_length=200)
    source_sha256 = models.CharField(max_length=64)
    source_options = models.JSONField()
    # With its checkpoint, its revision or its server.
    teacher = models.TextField()
    stored_spec = models.JSONField()
    request_sha256 = models.CharField(max_length=64)
    counts = models.JSONField(default=dict)
    is_stopped = models.BooleanField(default=False)

    # For a teacher on another server.
    encrypted_api_key = models.TextField(blank=True)
    chunks = models.JSONField(default=list)
    # Every request before this number has a saved outcome, but for those in `unanswered`.
    next_number = models.PositiveIntegerField(default=0)
    unanswered = models.JSONField(default=list)
    next_request_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.teacher

    @property
    def spec(self) -> DistillationSpec:
        return DistillationSpec.model_validate(self.stored_spec)

    @property
    def so_far(self) -> Yield:
        return Yield.model_validate(self.counts)

    @property
    def row(self) -> "models.QuerySet[Distillation]":
        return Distillation.objects.filter(pk=self.pk)
