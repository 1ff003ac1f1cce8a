from typing import Any

from django.db import models

from tuneyard.jobs.models.claims import Validated
from tuneyard.jobs.models.datasets import Dataset
from tuneyard.jobs.models.fleet import ModelVersion
from tuneyard.jobs.models.work import GpuWork, Work
from tuneyard.platform.models import id_field
from tuneyard.spec.batch import BatchOutcome, BatchSpec
from tuneyard.spec.evaluation import EvaluationSpec


class Generation(GpuWork, Validated):
    """Models answer the rows of a dataset: for an evaluation, for a batch, or for a teacher's dataset.

    It has a stage for each base model, and is queued again for each. `model` and `base_weights` are the present one's.
    """

    class Purpose(models.TextChoices):
        EVALUATION = "evaluation"
        BATCH = "batch"
        DISTILLATION = "distillation"

    NOUN = "generation"
    ID_PREFIXES = ("eval", "batch")
    DATASET_PATH = "dataset__"
    STEP_NAME = "reply"

    id = id_field("eval")
    purpose = models.CharField(max_length=16, choices=Purpose, default=Purpose.EVALUATION)
    dataset = models.ForeignKey(Dataset, models.SET_NULL, null=True, related_name="generations")
    dataset_name = models.CharField(max_length=200)
    # The dataset's own, as they were at submission.
    options = models.JSONField()
    skip_bad_rows = models.BooleanField()

    stage = models.PositiveSmallIntegerField(default=0)
    progress = models.FloatField(default=0)
    doing = models.TextField(blank=True)
    # Sentences on the rows that were left out, and on whatever else could mislead.
    notes = models.JSONField(default=list)
    # A `spec.evaluation.Findings`, or a `spec.batch.BatchOutcome`.
    findings = models.JSONField(null=True)

    @property
    def spec(self) -> EvaluationSpec:
        return EvaluationSpec.model_validate(self.stored_spec)

    @property
    def batch(self) -> BatchSpec:
        return BatchSpec.model_validate(self.stored_spec)

    @property
    def outcome(self) -> BatchOutcome:
        return BatchOutcome.model_validate(self.findings)

    @property
    def is_evaluation(self) -> bool:
        return self.purpose == self.Purpose.EVALUATION

    @property
    def kind_name(self) -> str:
        return self.NOUN if self.is_evaluation else "batch"

    def called(self) -> str:
        return "evaluation" if self.is_evaluation else "batch"

    @property
    def is_over(self) -> bool:
        """It has ended, and no worker can save another reply."""
        return self.has_ended and not self.attempts.filter(ended_at=None).exists()

    @classmethod
    def fields_on_entering(cls, status: Work.Status) -> dict[str, Any]:
        # The row stays after its end, and must not keep a checkpoint from being deleted.
        released = {"base_weights": None} if status in cls.ENDED else {}
        return super().fields_on_entering(status) | {"doing": ""} | released


class Answerer(models.Model):
    """One of a generation's models. Its weights are kept until the generation has ended."""

    generation = models.ForeignKey(Generation, models.CASCADE, related_name="answerers")
    place = models.PositiveSmallIntegerField()
    stage = models.PositiveSmallIntegerField()
    # As the user named it, and as pages do.
    given = models.CharField(max_length=200)
    name = models.TextField()
    model = models.ForeignKey(ModelVersion, models.PROTECT)
    job = models.ForeignKey("Job", models.SET_NULL, null=True, related_name="answerers")
    base_weights = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="answerers_based_on")
    adapter = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="answerers_adapted")
    system_prompt = models.TextField(blank=True)
    template_options = models.JSONField(null=True)
    # Chosen during validation.
    max_tokens = models.PositiveIntegerField(default=0)

    class Meta:
        ordering = ["place"]

    @property
    def weights(self) -> list[Any]:
        """The checkpoints that it needs. None for a base model."""
        return [checkpoint for checkpoint in (self.base_weights, self.adapter) if checkpoint]
