"""/v1/batches."""

from datetime import timedelta
from typing import Literal

from django.db.models import QuerySet
from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.openai.base import Body, OpenAIView, seconds
from tuneyard.api.openai.job_request import Metadata
from tuneyard.api.openai.new_files import Expiry
from tuneyard.api.openai.retries import RetriedView
from tuneyard.common.schema import Json
from tuneyard.jobs.batches.status import standing
from tuneyard.jobs.batches.submit import submit_batch
from tuneyard.jobs.lifecycle import actions
from tuneyard.jobs.models import Generation
from tuneyard.spec.batch import BatchSpec, Route
from tuneyard.spec.fields import Name


class NewBatch(Body):
    input_file_id: Name
    endpoint: Route
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None

    def as_spec(self) -> BatchSpec:
        lifetime = timedelta(seconds=self.output_expires_after.seconds) if self.output_expires_after else None
        return BatchSpec(**self.model_dump(), output_lifetime=lifetime)


def _batch_object(work: Generation) -> Json:
    (status, outcome), spec = standing(work), work.batch
    stages = {"completed": ["finalizing", status], "cancelled": ["cancelling", status]}.get(status, [status])
    moments = {
        f"{name}_at": seconds(work.ended_at) if work.ended_at and name in stages else None
        for name in ("finalizing", "completed", "failed", "cancelling", "cancelled", "expired")
    }
    usage = {
        "input_tokens": outcome.input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": outcome.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": outcome.input_tokens + outcome.output_tokens,
    }
    return {
        "id": work.id,
        "object": "batch",
        **spec.model_dump(exclude={"output_lifetime"}),
        "model": work.answerers.all()[0].given,
        "completion_window": "24h",
        "status": status,
        "errors": {"object": "list", "data": [error.model_dump() for error in outcome.errors]}
        if outcome.errors
        else None,
        **outcome.model_dump(include={"output_file_id", "error_file_id"}),
        "request_counts": outcome.model_dump(include={"total", "completed", "failed"}),
        "usage": usage if outcome.is_written else None,
        "created_at": seconds(work.created_at),
        "in_progress_at": work.started_at and seconds(work.started_at),
        "expires_at": None,
        **moments,
    }


class BatchView(OpenAIView):
    @property
    def batches(self) -> QuerySet[Generation]:
        return self.actor.team.generations.filter(purpose=Generation.Purpose.BATCH).prefetch_related("answerers")


class Batches(BatchView, RetriedView):
    def get(self, request: Request) -> HttpResponse:
        return self.page(self.batches, _batch_object)

    def post(self, request: Request) -> HttpResponse:
        spec = self.body(NewBatch).as_spec()
        with self.idempotency_key(spec.model_dump_json()) as key:
            work = submit_batch(self.actor, spec, key)
        return JsonResponse(_batch_object(work))


class OneBatch(BatchView):
    def get(self, request: Request, id: str) -> HttpResponse:
        return JsonResponse(_batch_object(get_object_or_404(self.batches, pk=id)))


class Cancel(BatchView):
    def post(self, request: Request, id: str) -> HttpResponse:
        actions.perform(self.actor, "cancel", get_object_or_404(self.batches, pk=id))
        return JsonResponse(_batch_object(get_object_or_404(self.batches, pk=id)))
