"""Evaluations: asking for one, following it, and reading its rows."""

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native.openapi import CSV, paged_route, route
from tuneyard.api.native.spreadsheets import csv_download
from tuneyard.api.native.work import IDEMPOTENCY_KEY, After, WorkView
from tuneyard.common.schema import Message
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.evaluations import results
from tuneyard.jobs.evaluations.submit import evaluations_of, submit_evaluation
from tuneyard.jobs.lifecycle import actions
from tuneyard.jobs.models import Generation, Prediction
from tuneyard.spec import api
from tuneyard.spec.evaluation import EvaluatedRow, EvaluationSpec, ShownRows
from tuneyard.spec.fields import Name


# The schema has an `Evaluation` already: a job's settings of that name.
class EvaluationReport(api.Evaluation):
    spec: EvaluationSpec  # type: ignore[assignment]


class EvaluationQuery(Message):
    job: Name | None = None
    """Only the evaluations of this job's result or checkpoints."""


class RowQuery(Message):
    show: ShownRows = "all"
    """Rows on which the models' scores are `different`, or on which one scored below 1 (`wrong`)."""
    model: int | None = Field(None, ge=0)
    """For `wrong`: only where the model at this place in `models` is, counting from 0."""


class EvaluationView(WorkView):
    @property
    def evaluations(self) -> QuerySet[Generation]:
        return evaluations_of(self.actor.team).prefetch_related("answerers")

    @property
    def evaluation(self) -> Generation:
        return get_object_or_404(self.evaluations, pk=self.kwargs["id"])

    def matching(self, work: Generation) -> QuerySet[Prediction]:
        query = self.query(RowQuery)
        return results.matching(work, query.show, query.model)


class Evaluations(EvaluationView):
    @paged_route("list_evaluations", EvaluationReport, query=EvaluationQuery)
    def get(self, request: Request) -> HttpResponse:
        """The team's evaluations, newest first."""
        job_id = self.query(EvaluationQuery).job
        found = self.evaluations.filter(answerers__job=job_id).distinct() if job_id else self.evaluations
        return self.page(found, results.describe)

    @route("create_evaluation", {201: EvaluationReport}, parameters=[IDEMPOTENCY_KEY], request=EvaluationSpec)
    def post(self, request: Request) -> HttpResponse:
        """Score models on a dataset, side by side. Only `models` and `dataset` are required."""
        work = submit_evaluation(self.actor, self.body(EvaluationSpec), self.idempotency_key)
        return reply(results.describe(work), 201)


class EvaluationDetail(EvaluationView):
    @route("get_evaluation", EvaluationReport)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The evaluation's status and progress, and each model's scores once it has succeeded."""
        return reply(results.describe(self.evaluation))

    @route("delete_evaluation", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete an evaluation that has ended, with its rows."""
        deletion.delete_ended(self.actor, self.evaluation.id)
        return reply()


class Cancel(EvaluationView):
    @route("cancel_evaluation", EvaluationReport, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """End the evaluation now, with no scores."""
        actions.perform(self.actor, "cancel", self.evaluation)
        return reply(results.describe(self.evaluation))


class Rows(EvaluationView):
    @paged_route("list_evaluation_rows", EvaluatedRow, query=RowQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """Each row with every model's reply and scores; none until the evaluation has succeeded."""
        return self.page(self.matching(self.evaluation), lambda row: EvaluatedRow(**row.data), "number")


class RowsCsv(EvaluationView):
    @route("download_evaluation_rows", CSV, query=RowQuery)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The same rows as a table."""
        work = self.evaluation
        return csv_download(f"{work.id}-rows.csv", results.as_table(work, self.matching(work)))


class Events(EvaluationView):
    @paged_route("list_evaluation_events", api.WorkEvent, query=After)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The evaluation's history, in order: statuses, phases, log lines and saved replies."""
        return self.history(self.evaluation)
