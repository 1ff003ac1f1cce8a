"""Jobs: submitting, steering, following, and getting the result."""

import orjson
from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.base import TeamView, whole_list
from tuneyard.api.native.openapi import BYTES, CSV, EVENT_STREAM, ZIP, paged_route, route
from tuneyard.api.native.spreadsheets import csv_download
from tuneyard.api.native.stream import progress_stream
from tuneyard.api.native.work import IDEMPOTENCY_KEY, After, WorkView
from tuneyard.common.schema import Message, parse
from tuneyard.jobs import kinds
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.history import events, listing, machine_samples, predictions, series, tensorboard
from tuneyard.jobs.lifecycle import actions
from tuneyard.jobs.models import Job
from tuneyard.jobs.scheduling.queue_position import queue_place, queue_places
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.submit import previews, resizing
from tuneyard.jobs.submit.submission import submit
from tuneyard.platform.web.streaming import download
from tuneyard.spec import api, verdict
from tuneyard.spec.events import Scored
from tuneyard.spec.job import JobSpec
from tuneyard.spec.members import MOST_MACHINES
from tuneyard.spec.preflight import Preflight
from tuneyard.spec.series import Series


class ProgressQuery(Message):
    id: list[str] = Field(min_length=1, max_length=100)
    """Once for each job. One that is not the team's is passed over."""


class SeriesQuery(Message):
    first_step: int = Field(0, ge=0, lt=2**31)
    last_step: int | None = Field(None, ge=0, lt=2**31)
    """Default: the newest."""
    points: int = Field(500, ge=2, le=2000)
    """The most buckets to divide the range into."""
    metric: list[str] = []
    """Once for each metric that is wanted. Default: all."""


class LogQuery(Message):
    q: str = Field("", max_length=200)
    """Only the lines that have this text, in any case."""
    before: int | None = Field(None, ge=0, lt=2**63)
    """Only the events with a lower number."""


class RolloutQuery(Message):
    step: int | None = Field(None, ge=0, lt=2**31)
    """Only this step's."""


class PredictionQuery(Message):
    show: verdict.Shown = "all"
    """Rows where the tuned model scored above the stronger baseline (`fixed`), below it (`broken`) or below 1."""


class MachineQuery(Message):
    points: int = Field(500, ge=1, le=10_000)
    """A longer series is thinned evenly to at most this many."""
    machine: int = Field(1, ge=1, le=MOST_MACHINES)
    """For a job on several."""


class ResumeQuery(Message):
    machines: int | None = Field(None, ge=1, le=MOST_MACHINES)
    """Go on with this many machines. A job that is queued can be given another number too."""


class JobView(WorkView):
    @property
    def jobs(self) -> QuerySet[Job]:
        return self.actor.team.jobs.all()

    @property
    def job(self) -> Job:
        return get_object_or_404(self.jobs, pk=self.kwargs["id"])

    def act(self, action: actions.Action) -> HttpResponse:
        actions.perform(self.actor, action, self.job)
        return self.job_reply()

    def job_reply(self) -> HttpResponse:
        job = get_object_or_404(_described(self.jobs), pk=self.kwargs["id"])
        return reply(schemas.Job.of(job, queue_place(job)))


def _described(jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.select_related("model").prefetch_related("inputs__reading")


class Jobs(JobView):
    @paged_route("list_jobs", schemas.Job, query=listing.JobFilter)
    def get(self, request: Request) -> HttpResponse:
        """The team's jobs, newest first."""
        jobs, next_url = self.paginate(_described(listing.matching(self.actor.team, self.query(listing.JobFilter))))
        places = queue_places(jobs)
        shown = [schemas.Job.of(job, places.get(job.id)) for job in jobs]
        return reply(schemas.Page[schemas.Job](results=shown, next=next_url))

    @route("create_job", {201: schemas.Job}, parameters=[IDEMPOTENCY_KEY], request=JobSpec)
    def post(self, request: Request) -> HttpResponse:
        """Submit a job. Only `model` and `datasets` are required."""
        job = submit(self.actor, self.body(JobSpec), self.idempotency_key)
        return reply(schemas.Job.of(job, queue_place(job)), 201)


class Progress(JobView):
    @route("stream_progress", EVENT_STREAM, query=ProgressQuery)
    def get(self, request: Request) -> StreamingHttpResponse:
        """Several jobs' `id`, `status`, `phase`, `step` and `total_steps` as server-sent events, until all end."""
        asked = parse(ProgressQuery, {"id": events.storable(request.query_params.getlist("id"))})
        return progress_stream(list(self.jobs.filter(pk__in=asked.id).values_list("pk", flat=True)))


class QuickPreflight(TeamView):
    changes_nothing = True

    @route("preflight_job", Preflight, request=JobSpec)
    def post(self, request: Request) -> HttpResponse:
        """What the job would train on, and what would go wrong, from a sample of its data. Nothing is submitted."""
        spec = self.body(JobSpec)
        if spec.environment or any(reward.type == "python" for reward in spec.scoring_rewards):
            self.caller.require_change()  # Checking it runs its code.
        return reply(previews.quick_preflight(self.actor, spec))


class JobDetail(JobView):
    @route("get_job", schemas.Job)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The job's status, progress and settings."""
        return self.job_reply()

    @route("delete_job", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete a job that has ended, with its result, checkpoints, history and exports."""
        deletion.delete_job(self.actor, self.job.id)
        return reply()


class Cancel(JobView):
    @route("cancel_job", schemas.Job, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """End the job now. Its committed checkpoints stay."""
        return self.act("cancel")


class Pause(JobView):
    @route("pause_job", schemas.Job, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Finish the step, save a checkpoint and free the GPUs."""
        return self.act("pause")


class Resume(JobView):
    @route("resume_job", schemas.Job, query=ResumeQuery, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Queue a paused job again, or one that failed with `error.resumable`. It goes on from its last checkpoint."""
        if machines := self.query(ResumeQuery).machines:
            resizing.set_machines(self.job, machines)
        return self.act("resume")


class Metrics(JobView):
    @paged_route("list_metrics", api.StepMetrics)
    def get(self, request: Request, id: str) -> HttpResponse:
        """One entry for each training step, or for every `logging_steps` of them, in order."""
        return self.page(events.steps(self.job), events.as_metrics, "step", 1000)


class TensorBoard(JobView):
    @route("download_tensorboard", BYTES)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The metrics so far, as a TensorBoard event file. Keep `tfevents` in its name."""
        job = self.job
        return download(tensorboard.event_file(job), "application/octet-stream", tensorboard.file_name(job))


class MetricSeries(JobView):
    @route("get_series", Series, query=SeriesQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The metrics for a chart: each one's mean, lowest and highest value in equal buckets of steps."""
        asked = parse(SeriesQuery, request.query_params.dict() | {"metric": request.query_params.getlist("metric")})
        return reply(series.read(self.job, asked.first_step, asked.last_step, asked.points, asked.metric))


class Scores(JobView):
    @paged_route("list_scores", Scored)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The evaluations during training, by step. Step 0 is the model that the job started with."""
        return self.page(events.scores(self.job), lambda event: Scored(**event.data), "step", 1000)


class Rollouts(JobView):
    @paged_route("list_rollouts", schemas.Rollouts, query=RolloutQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """Some of each GRPO step's prompts, with their replies and rewards, by step."""
        stored, step = self.job.rollouts.all(), self.query(RolloutQuery).step
        return self.page(stored if step is None else stored.filter(step=step), schemas.Rollouts.copying, "step", 10)


class Predictions(JobView):
    @paged_route("list_predictions", verdict.Prediction, query=PredictionQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The held-out rows behind `evaluation.task`, each with every model's reply and scores."""
        found = predictions.matching(self.job, self.query(PredictionQuery).show)
        return self.page(found, lambda row: verdict.Prediction(**row.data), "number")


class PredictionsCsv(JobView):
    @route("download_predictions", CSV, query=PredictionQuery)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The same rows as a table."""
        job = self.job
        return csv_download(f"{job.id}-predictions.csv", predictions.as_table(job, self.query(PredictionQuery).show))


class Machine(JobView):
    @route("list_machine_samples", schemas.Page[schemas.MachineSample], query=MachineQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The load on the job's GPUs and its machine over the whole job, oldest first."""
        job, asked = self.job, self.query(MachineQuery)
        samples = machine_samples.thinned(job, asked.machine, asked.points)
        return HttpResponse(orjson.dumps({"results": samples, "next": None}), content_type="application/json")


class Events(JobView):
    @paged_route("list_events", api.WorkEvent, query=After)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The job's history, in order: statuses, phases, log lines, steps, scores and checkpoints."""
        return self.history(self.job)


class Log(JobView):
    @paged_route("list_log", api.WorkEvent, query=LogQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The job's events but for steps and scores, newest first."""
        asked = self.query(LogQuery)
        return self.page(events.log_entries(self.job, asked.before, asked.q), events.as_dict, "-number", 200)


class Stream(JobView):
    @route("stream_events", EVENT_STREAM, query=After)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The same events as server-sent events, until the job ends. `Last-Event-ID` resumes."""
        return self.follow(self.job)


class Checkpoints(JobView):
    @paged_route("list_checkpoints", schemas.Checkpoint)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The checkpoints in storage, oldest first."""
        stored = checkpoints.newest_first(self.job)
        best = checkpoints.best_of(list(stored))
        return self.page(stored, lambda row: schemas.Checkpoint.of(row, row == best, self.artifacts(row)), "created_at")


class CheckpointDetail(JobView):
    @route("delete_checkpoint", {204: None})
    def delete(self, request: Request, id: str, checkpoint_id: str) -> HttpResponse:
        """Delete one checkpoint of a job that has ended."""
        job = self.job
        kinds.of(job).delete_checkpoint(self.actor, get_object_or_404(job.checkpoints, pk=checkpoint_id))
        return reply()


class Artifacts(JobView):
    @route("list_artifacts", schemas.Page[api.Artifact])
    def get(self, request: Request, id: str) -> HttpResponse:
        """The result's files; none until the job has succeeded."""
        return whole_list(self.result_files(self.job))


class Download(JobView):
    @route(
        "download_result",
        ZIP,
        parameters=[OpenApiParameter("checkpoint", str, description="A checkpoint's id, in place of the result.")],
    )
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The result as one zip file."""
        job = self.job
        if checkpoint_id := request.query_params.get("checkpoint"):
            return self.download(job, get_object_or_404(job.checkpoints, pk=events.storable(checkpoint_id)))
        return self.download(job)
