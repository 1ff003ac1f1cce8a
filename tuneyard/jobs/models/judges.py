from django.conf import settings
from django.db import models

from tuneyard.jobs.models.fleet import ModelVersion


class Judge(models.Model):
    """What a spec does not hold of a judge that it names: the very weights, or the key for the server."""

    # One of these three is set.
    job = models.ForeignKey("Job", models.CASCADE, null=True, related_name="judges")
    generation = models.ForeignKey("Generation", models.CASCADE, null=True, related_name="judges")
    dataset = models.ForeignKey("Dataset", models.CASCADE, null=True, related_name="judges")
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="judges")
    # Its `url`, or else its `model`.
    name = models.TextField()
    encrypted_api_key = models.TextField(blank=True)
    model = models.ForeignKey(ModelVersion, models.PROTECT, null=True)
    is_tuned = models.BooleanField(default=False)
    weights = models.ForeignKey("Checkpoint", models.SET_NULL, null=True, related_name="judges")

    def __str__(self) -> str:
        return self.name
