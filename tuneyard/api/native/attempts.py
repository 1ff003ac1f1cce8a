"""A job's attempts, and why each ended."""

from datetime import datetime
from typing import Literal, Self

from django.http import HttpResponse
from rest_framework.request import Request

from tuneyard.api.native import schemas
from tuneyard.api.native.jobs import JobView
from tuneyard.api.native.openapi import paged_route
from tuneyard.jobs import models
from tuneyard.jobs.lifecycle import end_reasons
from tuneyard.spec.api import WorkError
from tuneyard.spec.worker import AttemptKind


class Attempt(schemas.FromRow):
    id: str
    kind: AttemptKind
    """`fetch` downloads the model, and holds no device."""
    worker: str
    """Its name."""
    devices: list[int]
    machine: int
    """From 1. An attempt on several workers is listed once for each, with that worker's own end."""
    outcome: Literal["succeeded", "stopped", "failed", "lost"] | None
    """Null while it is live."""
    end_reason: end_reasons.EndReason | None
    explanation: str | None
    """Why it ended, in words."""
    error: WorkError | None
    created_at: datetime
    started_at: datetime | None
    """When it got its devices."""
    devices_released_at: datetime | None
    """It may go on uploading after this."""
    ended_at: datetime | None

    @classmethod
    def of(cls, row: models.Attempt) -> Self:
        return cls.copying(
            row,
            worker=row.worker.name,
            machine=row.machine + 1,
            outcome=row.outcome or None,
            end_reason=row.end_reason or None,
            explanation=end_reasons.explanation(row),
            error=row.failure,
        )


class Attempts(JobView):
    @paged_route("list_attempts", Attempt)
    def get(self, request: Request, id: str) -> HttpResponse:
        """Each time that a worker was given the job, and why that ended, oldest first."""
        return self.page(self.job.attempts.select_related("worker"), Attempt.of, "created_at")
