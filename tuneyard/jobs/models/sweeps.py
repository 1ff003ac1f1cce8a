import math

from django.db import models
from django.db.models import Q

from tuneyard.jobs.models.work import Work
from tuneyard.platform.models import Team, User, id_field
from tuneyard.spec.events import RoundScored
from tuneyard.spec.workfolder import Round


class Sweep(models.Model):
    """A search for better settings. Lock it before any of its trials' jobs."""

    class Status(models.TextChoices):
        VALIDATING = "validating"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    REDUCTION = 3
    """Each round keeps one trial in this many, and trains those this many times as far."""

    id = id_field("sweep")
    team = models.ForeignKey(Team, models.PROTECT, related_name="sweeps")
    created_by = models.ForeignKey(User, models.PROTECT)
    name = models.CharField(max_length=200)
    idempotency_key = models.CharField(max_length=255, blank=True)
    request_sha256 = models.CharField(max_length=64)
    from_job = models.ForeignKey("jobs.Job", models.SET_NULL, null=True, related_name="sweeps")
    # A `spec.sweep.SweepSpec.search`.
    search = models.JSONField(null=True)
    # As asked for. A small search space gives fewer.
    trial_count = models.PositiveSmallIntegerField()
    # Until the other trials have been made. The first one drops its own when it ends, which may be sooner.
    encrypted_tracker_keys = models.JSONField(default=dict)

    status = models.CharField(max_length=16, choices=Status, default=Status.VALIDATING)
    # What it found, or why it failed.
    conclusion = models.TextField(blank=True)
    # When a server task was last asked to take its next step. Cleared by that step.
    sent_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(auto_now_add=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["team", "-created_at"]),
            models.Index(fields=["status"], condition=Q(ended_at=None), name="open_sweeps"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["team", "idempotency_key"],
                condition=~Q(idempotency_key=""),
                name="one_sweep_an_idempotency_key",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def rounds(self) -> int:
        """Known from the start, since the first trial may train before the others are made."""
        choices = [len(values) if isinstance(values, list) else math.inf for values in (self.search or {}).values()]
        count, trials = 2, min(self.trial_count, math.prod(choices or [math.inf]))
        while self.REDUCTION ** (count - 1) < trials:
            count += 1
        return count


class Trial(models.Model):
    """What makes a job one of a sweep's. It outlives the job, so that the sweep's table stays whole."""

    sweep = models.ForeignKey(Sweep, models.CASCADE, related_name="trials", db_index=False)
    job = models.OneToOneField("jobs.Job", models.SET_NULL, null=True, related_name="trial")
    number = models.PositiveSmallIntegerField()
    settings = models.JSONField(default=dict)
    # The round that it has been let into. This and the scores change only under its job's lock.
    round = models.PositiveSmallIntegerField(default=1)
    # A `spec.events.RoundScored` for each round that it has ended.
    stored_scores = models.JSONField(default=list)
    # Set when the sweep ends: a `spec.sweep.SweepTrial.status`.
    final_status = models.CharField(max_length=16, blank=True)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["sweep", "number"], name="one_trial_a_number")]

    @property
    def scores(self) -> list[RoundScored]:
        return [RoundScored.model_validate(item) for item in self.stored_scores]

    def score_in(self, round: int) -> RoundScored | None:
        return next((score for score in self.scores if score.round == round), None)

    @property
    def current_round(self) -> Round:
        return Round(number=self.round, share=self.sweep.REDUCTION ** float(self.round - self.sweep.rounds))

    @property
    def is_waiting(self) -> bool:
        """It has ended its round, and goes on only if its sweep says so."""
        is_paused = self.job is not None and self.job.status == Work.Status.PAUSED
        return is_paused and not self.current_round.is_last and self.score_in(self.round) is not None
