from typing import Any

from django.db import models
from django.db.models import F, Q
from django.db.models.fields.json import KT

from tuneyard.jobs.models.claims import Validated
from tuneyard.jobs.models.datasets import Dataset, Reading, Tokenization
from tuneyard.jobs.models.sweeps import Trial
from tuneyard.jobs.models.work import GpuWork, Work
from tuneyard.platform.models import id_field
from tuneyard.spec.job import JobSpec
from tuneyard.spec.run import RunSpec


class Job(GpuWork, Validated):
    NOUN = "job"
    HAS_WEBHOOKS = True
    DATASET_PATH = "inputs__dataset__"
    LIVE_COLUMNS = (*GpuWork.LIVE_COLUMNS, "step", "total_steps")
    INTERACTIVE = "interactive"
    """The method of a run of the training API. It has no attempts of its own, and lives in a host's."""
    LISTED = Q(trial=None) | Q(status=Work.Status.SUCCEEDED)
    """Of a sweep's trials, lists and webhooks have only the best one, once it has succeeded."""
    PROGRESS = (
        "phase",
        "step",
        "total_steps",
        "latest_metrics",
        "seconds_per_step",
        "evaluation",
        "early_stop_reason",
        "tracker_urls",
    )
    """The columns that its events change."""

    id = id_field(NOUN)
    # Empty while the method waits on a dataset that is still being read; the spec is resolved when it is set.
    method = models.CharField(max_length=16, blank=True)
    start_adapter = models.ForeignKey("Checkpoint", models.PROTECT, null=True, related_name="jobs_continuing")
    # Both by the tracker's name.
    encrypted_tracker_keys = models.JSONField(default=dict)
    tracker_urls = models.JSONField(default=dict)
    # The dotted paths of the settings that `jobs.submit.auto_settings` has yet to choose.
    auto_settings = models.JSONField(default=list)
    # Of a job that came through the OpenAI-compatible API: what that gives back as it was sent.
    openai_request = models.JSONField(null=True)

    step = models.PositiveIntegerField(default=0)
    total_steps = models.PositiveIntegerField(null=True)
    seconds_per_step = models.FloatField(null=True)
    latest_metrics = models.JSONField(default=dict)
    preflight = models.JSONField(null=True)
    evaluation = models.JSONField(null=True)
    early_stop_reason = models.TextField(blank=True)

    class Meta(GpuWork.Meta):
        # One for each filter of `jobs.history.listing`, so that a rare value is found without reading the other jobs.
        indexes = [
            *GpuWork.Meta.indexes,
            *(
                models.Index(fields=["team", column, "-created_at", "-id"], name=f"jobs_by_{column}")
                for column in ("status", "method", "model", "created_by")
            ),
            models.Index(
                "team", KT("evaluation__verdict"), F("created_at").desc(), F("id").desc(), name="jobs_by_verdict"
            ),
            # For estimates.
            models.Index(
                fields=["gpu_type", "method", "-created_at"], condition=Q(status="succeeded"), name="jobs_alike"
            ),
        ]

    @property
    def kind_name(self) -> str:
        return "run" if self.method == self.INTERACTIVE else "job"

    @property
    def spec(self) -> JobSpec:
        return (RunSpec if self.method == self.INTERACTIVE else JobSpec).model_validate(self.stored_spec)

    @property
    def start(self) -> Any:
        """The checkpoint that `start_from` named, or None."""
        return self.start_adapter or self.base_weights

    @property
    def as_trial(self) -> Trial | None:
        return getattr(self, "trial", None)

    @property
    def stopped_early(self) -> bool:
        return self.status == self.Status.SUCCEEDED and bool(self.early_stop_reason)

    @property
    def seconds_left(self) -> float | None:
        """Of training. Nothing is known of how long the evaluation and the upload will take."""
        steps_left = (self.total_steps or 0) - self.step
        if self.status != self.Status.RUNNING or self.seconds_per_step is None or steps_left <= 0:
            return None
        return steps_left * self.seconds_per_step

    @classmethod
    def fields_on_entering(cls, status: Work.Status) -> dict[str, Any]:
        return super().fields_on_entering(status) | ({"encrypted_tracker_keys": {}} if status in cls.ENDED else {})

    def fields_kept_for_resuming(self) -> dict[str, Any] | None:
        # A sweep does not wait for a trial that has failed.
        return None if self.as_trial else {"encrypted_tracker_keys": self.encrypted_tracker_keys}


class MetadataPair(models.Model):
    """A user's own label on a job. Rows, since databases disagree on how to look up just any key of a JSON object."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="metadata", db_index=False)
    key = models.CharField(max_length=64)
    value = models.CharField(max_length=512, blank=True)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["job", "key"], name="one_metadata_value_a_key")]
        indexes = [models.Index(fields=["key", "value"])]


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


class Rollout(models.Model):
    """Some of a GRPO step's groups. They are large, so they are kept out of the job's events."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="rollouts", db_index=False)
    step = models.PositiveIntegerField()
    # Each is a `spec.events.RolloutGroup`.
    groups = models.JSONField()

    class Meta:
        ordering = ["step"]
        constraints = [models.UniqueConstraint(fields=["job", "step"], name="one_rollout_a_step")]


class Prediction(models.Model):
    """A row of a job's verdict or of an evaluation, with each model's reply. They are too large to be events."""

    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="predictions", db_index=False)
    generation = models.ForeignKey("Generation", models.CASCADE, null=True, related_name="predictions", db_index=False)
    number = models.PositiveIntegerField()
    # Copies from `data`, to filter by. The score is the tuned model's, or in an evaluation the lowest.
    change = models.CharField(max_length=16)
    score = models.FloatField(null=True)
    # A `spec.verdict.Prediction`, or a `spec.evaluation.EvaluatedRow`.
    data = models.JSONField()

    class Meta:
        ordering = ["number"]
        constraints = [
            models.UniqueConstraint(fields=["job", "number"], name="one_prediction_a_number"),
            models.UniqueConstraint(fields=["generation", "number"], name="one_evaluated_row_a_number"),
        ]


class MachineSample(models.Model):
    """A `spec.events.Machine`. They are many, so they are kept out of the job's events."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="machine_samples", db_index=False)
    machine = models.PositiveSmallIntegerField(default=1)
    # Without gaps for one machine of the job, so that the database can pick every nth.
    number = models.PositiveIntegerField()
    time = models.DateTimeField()
    data = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "machine", "number"], name="one_machine_sample_a_number")]
