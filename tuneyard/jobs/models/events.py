"""The history of any work, and the summaries that a job's charts are drawn from."""

from django.db import models
from django.db.models import Q
from django.utils import timezone

from tuneyard.jobs.models.attempts import OfWork
from tuneyard.jobs.models.exports import Export
from tuneyard.jobs.models.generations import Generation
from tuneyard.jobs.models.hosts import Host
from tuneyard.jobs.models.jobs import Job


class Event(OfWork):
    """Numbered within its work in commit order, so that a number is a safe place to resume a stream from."""

    # The constraints below serve as their indexes. This is by far the largest table, and each index slows a report.
    job = models.ForeignKey(Job, models.CASCADE, null=True, related_name="events", db_index=False)
    export = models.ForeignKey(Export, models.CASCADE, null=True, related_name="events", db_index=False)
    host = models.ForeignKey(Host, models.CASCADE, null=True, related_name="events", db_index=False)
    generation = models.ForeignKey(Generation, models.CASCADE, null=True, related_name="events", db_index=False)

    number = models.BigIntegerField()
    time = models.DateTimeField(default=timezone.now)
    type = models.CharField(max_length=32)
    # Only of the types `step` and `score`.
    step = models.PositiveIntegerField(null=True)
    data = models.JSONField()

    class Meta:
        constraints = [
            *OfWork.Meta.constraints,
            models.UniqueConstraint(fields=["job", "number"], name="one_event_a_number"),
            models.UniqueConstraint(
                fields=["export", "number"], condition=Q(export__isnull=False), name="one_export_event_a_number"
            ),
            models.UniqueConstraint(
                fields=["host", "number"], condition=Q(host__isnull=False), name="one_host_event_a_number"
            ),
            models.UniqueConstraint(
                fields=["generation", "number"],
                condition=Q(generation__isnull=False),
                name="one_generation_event_a_number",
            ),
            models.UniqueConstraint(
                fields=["job", "type", "step"], condition=Q(step__isnull=False), name="one_event_a_step"
            ),
        ]
        indexes = [models.Index(fields=["job", "number"], condition=Q(step=None), name="events_besides_steps")]


class StepSummary(models.Model):
    """The metrics of the `width` steps from `first_step`, which is a multiple of it. See `jobs.history.series`."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="step_summaries", db_index=False)
    width = models.PositiveIntegerField()
    first_step = models.PositiveIntegerField()
    metrics = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "width", "first_step"], name="one_summary_a_bucket")]
