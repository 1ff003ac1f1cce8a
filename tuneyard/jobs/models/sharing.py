"""How teams share the fleet: their quotas, what they have used, and the state of the queue."""

from django.db import models

from tuneyard.jobs.models.fleet import GpuType
from tuneyard.platform.models import Team, User


class Quota(models.Model):
    """A team's limits. An empty one is no limit, and a team with no row has none."""

    team = models.OneToOneField(Team, models.CASCADE, primary_key=True, related_name="+")
    gpus = models.PositiveIntegerField("GPUs at once", null=True, blank=True)
    gpu_hours = models.FloatField("GPU-hours a month", null=True, blank=True)
    storage_gib = models.FloatField("storage (GiB)", null=True, blank=True)
    high_priority = models.BooleanField("may use the high priority", default=True)
    # The one limit that the team's owners set, and that a job may raise.
    default_max_hours = models.FloatField("a job's default time limit, in hours", null=True, blank=True)

    def __str__(self) -> str:
        return f"Quota of {self.team}"

    @classmethod
    def of(cls, team_id: str) -> "Quota":
        return cls.objects.filter(team_id=team_id).first() or cls(team_id=team_id)

    @property
    def storage_bytes(self) -> int | None:
        return None if self.storage_gib is None else round(self.storage_gib * 2**30)


class Charge(models.Model):
    """The GPU-hours that an attempt used on one day, in UTC."""

    # Not a foreign key: deleting a job must not give its hours back.
    attempt_id = models.CharField(max_length=32)
    day = models.DateField(db_index=True)
    team = models.ForeignKey(Team, models.CASCADE, related_name="+", db_index=False)
    user = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    gpu_type = models.ForeignKey(GpuType, models.PROTECT, related_name="+", db_index=False)
    gpu_hours = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["attempt_id", "day"], name="one_charge_an_attempt_a_day")]
        indexes = [models.Index(fields=["team", "day"])]

    def __str__(self) -> str:
        return f"{self.gpu_hours:.2f} GPU-hours on {self.day}"


class Tally(models.Model):
    """See `jobs.quotas.tallies`."""

    key = models.CharField(primary_key=True, max_length=32)
    sums = models.JSONField()
    counted_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.key


class Queue(models.Model):
    """What the last scheduling pass left. There is one row, so a queue that moves costs one write."""

    # A pass writes only if this is still what it read, so two schedulers cannot both give a device away.
    version = models.BigIntegerField(default=0)
    # By work id: the fields of a `scheduling.entries.Reservation`.
    reservations = models.JSONField(default=dict, db_column="turns")
    # By work id, from 1.
    places = models.JSONField(default=dict)
    placed_at = models.DateTimeField(null=True)
