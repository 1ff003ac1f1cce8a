"""Jobs: submitting, steering, following, and getting the result."""

from collections.abc import Callable

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.base import TeamView, whole_list
from tuneyard.api.native.openapi import PAGING, query_parameters
from tuneyard.api.native.stream import event_stream
from tuneyard.jobs import archives, checkpoints, events, previews, states
from tuneyard.jobs.models import Checkpoint, Job
from tuneyard.jobs.submission import submit
from tuneyard.platform.streaming import stream
from tuneyard.spec.base import Message, parse
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.job import JobSpec
from tuneyard.spec.preflight import Preflight


class After(Message):
    after: int = Field(0, ge=0, lt=2**63)
    """Only the events with a higher number."""


class JobView(TeamView):
    @property
    def jobs(self) -> QuerySet[Job]:
        return self.actor.team.jobs.select_related("model").prefetch_related("inputs__reading")

    @property
    def job(self) -> Job:
        return get_object_or_404(self.jobs, pk=self.kwargs["id"])

    def artifacts(self, checkpoint: Checkpoint) -> list[schemas.Artifact]:
        return [
            schemas.Artifact(**dict(file), url=self.request.build_absolute_uri(url))
            for file, url in checkpoints.signed_files(checkpoint)
        ]


class Jobs(JobView):
    @extend_schema(operation_id="list_jobs", parameters=PAGING, responses=schemas.Page[schemas.Job])
    def get(self, request: Request) -> HttpResponse:
        """The team's jobs, newest first."""
        return self.page(self.jobs, schemas.Job.of)

    @extend_schema(
        operation_id="create_job",
        parameters=[OpenApiParameter("Idempotency-Key", str, "header", description="A repeat returns the same job.")],
        request=JobSpec,
        responses={201: schemas.Job},
    )
    def post(self, request: Request) -> HttpResponse:
        """Submit a job. Only `model` and `datasets` are required."""
        job = submit(self.actor, self.body(JobSpec), request.headers.get("Idempotency-Key", ""))
        return reply(schemas.Job.of(job), 201)


class QuickPreflight(TeamView):
    changes_nothing = True

    @extend_schema(operation_id="preflight_job", request=JobSpec, responses=Preflight)
    def post(self, request: Request) -> HttpResponse:
        """What the job would train on, and what would go wrong, from a sample of its data. Nothing is submitted."""
        return reply(previews.quick_preflight(self.actor, self.body(JobSpec)))


class JobDetail(JobView):
    @extend_schema(operation_id="get_job", responses=schemas.Job)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The job's status, progress and settings."""
        return reply(schemas.Job.of(self.job))


class ActionView(JobView):
    def act(self, action: Callable[[str], None]) -> HttpResponse:
        action(self.job.id)
        return reply(schemas.Job.of(self.job))


class Cancel(ActionView):
    @extend_schema(operation_id="cancel_job", request=None, responses=schemas.Job)
    def post(self, request: Request, id: str) -> HttpResponse:
        """End the job now. Its committed checkpoints stay."""
        return self.act(states.cancel)


class Pause(ActionView):
    @extend_schema(operation_id="pause_job", request=None, responses=schemas.Job)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Finish the step, save a checkpoint and free the GPUs."""
        return self.act(states.pause)


class Resume(ActionView):
    @extend_schema(operation_id="resume_job", request=None, responses=schemas.Job)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Queue a paused job again. It continues from its last checkpoint."""
        return self.act(states.resume)


class Metrics(JobView):
    @extend_schema(operation_id="list_metrics", parameters=PAGING, responses=schemas.Page[schemas.StepMetrics])
    def get(self, request: Request, id: str) -> HttpResponse:
        """One entry for each training step, in order."""
        return self.page(self.job.events.filter(type="step"), events.as_metrics, "number", 1000)


class Events(JobView):
    @extend_schema(
        operation_id="list_events",
        parameters=[*PAGING, *query_parameters(After)],
        responses=schemas.Page[schemas.JobEvent],
    )
    def get(self, request: Request, id: str) -> HttpResponse:
        """The job's history, in order: statuses, phases, log lines, steps and checkpoints."""
        return self.page(self.job.events.filter(number__gt=self.query(After).after), events.as_dict, "number", 1000)


class Stream(JobView):
    @extend_schema(
        operation_id="stream_events",
        parameters=query_parameters(After),
        responses={(200, "text/event-stream"): OpenApiTypes.STR},
    )
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The same events as server-sent events, until the job ends. `Last-Event-ID` resumes."""
        last_seen = request.headers.get("Last-Event-ID")
        start = parse(After, {"after": last_seen}) if last_seen else self.query(After)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingHttpResponse(
            event_stream(self.job.id, start.after), content_type="text/event-stream", headers=headers
        )


class Checkpoints(JobView):
    @extend_schema(operation_id="list_checkpoints", parameters=PAGING, responses=schemas.Page[schemas.Checkpoint])
    def get(self, request: Request, id: str) -> HttpResponse:
        """The checkpoints in storage, oldest first."""
        stored = self.job.checkpoints.filter(kind="checkpoint").select_related("attempt")
        return self.page(stored, lambda row: schemas.Checkpoint.copying(row, files=self.artifacts(row)), "created_at")


class Artifacts(JobView):
    @extend_schema(operation_id="list_artifacts", responses=schemas.Page[schemas.Artifact])
    def get(self, request: Request, id: str) -> HttpResponse:
        """The result's files; none until the job has succeeded."""
        result = checkpoints.result_of(self.job)
        return whole_list(self.artifacts(result) if result else [])


class Download(JobView):
    @extend_schema(
        operation_id="download_result",
        parameters=[OpenApiParameter("checkpoint", str, description="A checkpoint's id, in place of the result.")],
        responses={(200, "application/zip"): OpenApiTypes.BINARY},
    )
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The result as one zip file."""
        job = self.job
        name = slugify(job.name)[:80] or job.id
        if checkpoint_id := request.query_params.get("checkpoint"):
            checkpoint = get_object_or_404(job.checkpoints, pk=events.storable(checkpoint_id))
            name += f"-step-{checkpoint.step}"
        elif result := checkpoints.result_of(job):
            checkpoint = result
        else:
            raise ConflictError(f"Only a job that has succeeded has a result, and this job's status is {job.status}.")
        headers = {"Content-Disposition": content_disposition_header(True, f"{name}.zip")}
        return StreamingHttpResponse(
            stream(archives.zip_chunks(checkpoint, name)), content_type="application/zip", headers=headers
        )
