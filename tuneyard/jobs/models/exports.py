from typing import Any

from django.db import models

from tuneyard.jobs.models.jobs import Job
from tuneyard.jobs.models.work import Work
from tuneyard.platform.models import id_field
from tuneyard.spec.export import ExportSpec


class Export(Work):
    NOUN = "export"

    id = id_field(NOUN)
    # What the worker must have free.
    ram_gib = models.FloatField()
    progress = models.FloatField(default=0)
    doing = models.TextField(blank=True)
    difference = models.FloatField(null=True)
    # A `spec.gguf.QuantizedScore`.
    score = models.JSONField(null=True)
    notes = models.JSONField(default=list)
    hub_url = models.CharField(max_length=1000, blank=True)

    @property
    def spec(self) -> ExportSpec:
        return ExportSpec.model_validate(self.stored_spec)

    @classmethod
    def fields_on_entering(cls, status: Work.Status) -> dict[str, Any]:
        return super().fields_on_entering(status) | {"doing": "", "progress": float(status == cls.Status.SUCCEEDED)}


class ExportSource(models.Model):
    """One of an export's `sources`. Its checkpoint is kept until the export has ended."""

    export = models.ForeignKey(Export, models.CASCADE, related_name="sources")
    # An export of several jobs outlives one of them, and goes on naming its id.
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="export_sources")
    checkpoint = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="export_sources")
    step = models.PositiveIntegerField()
    is_result = models.BooleanField()
    weight = models.FloatField()

    class Meta:
        ordering = ["pk"]
