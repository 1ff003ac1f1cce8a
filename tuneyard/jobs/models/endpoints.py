from django.db import models

from tuneyard.jobs.models.attempts import Checkpoint
from tuneyard.platform.models import Team, User, id_field


class Endpoint(models.Model):
    """A name for trained weights. Lock it before their job."""

    id = id_field("endpoint")
    team = models.ForeignKey(Team, models.PROTECT, related_name="endpoints", db_index=False)
    name = models.CharField(max_length=63)
    # Those of its newest version.
    weights = models.ForeignKey(Checkpoint, models.PROTECT, related_name="endpoints")
    keep_warm = models.BooleanField(default=False, db_index=True)
    why_not_warm = models.TextField(blank=True)
    # Whose Hub token loads a gated model that is kept warm.
    changed_by = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "name"], name="one_endpoint_a_name")]

    def __str__(self) -> str:
        return self.name


class EndpointVersion(models.Model):
    """One change of an endpoint. It outlives its weights, so that the history stays whole."""

    endpoint = models.ForeignKey(Endpoint, models.CASCADE, related_name="versions", db_index=False)
    number = models.PositiveIntegerField()
    weights = models.ForeignKey(Checkpoint, models.SET_NULL, null=True, related_name="endpoint_versions")
    # A `spec.endpoint.EndpointVersion`'s `model`, `description`, `verdict` and `summary`.
    about = models.JSONField()
    # The numbers of the version that a rollback from here brings back, and of the one that this rolled back.
    before = models.PositiveIntegerField(null=True)
    undoes = models.PositiveIntegerField(null=True)
    created_by = models.ForeignKey(User, models.PROTECT)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["-number"]
        constraints = [models.UniqueConstraint(fields=["endpoint", "number"], name="one_version_a_number")]

    @property
    def is_deleted(self) -> bool:
        """A run's deleted save keeps its row for as long as something rests on it."""
        return self.weights is None or self.weights.kind == "temporary"
