"""Exports: asking for one, following it, and getting its files."""

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.base import whole_list
from tuneyard.api.native.openapi import EVENT_STREAM, ZIP, paged_route, route
from tuneyard.api.native.work import IDEMPOTENCY_KEY, After, WorkView
from tuneyard.common.schema import Message
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.exports.submit import submit_export
from tuneyard.jobs.lifecycle import actions
from tuneyard.jobs.models import Export
from tuneyard.spec import api
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.fields import Name


class ExportQuery(Message):
    job: Name | None = None
    """Only the exports that have a source in this job."""


class ExportView(WorkView):
    @property
    def exports(self) -> QuerySet[Export]:
        return self.actor.team.exports.select_related("storage__bucket").prefetch_related("sources")

    @property
    def export(self) -> Export:
        return get_object_or_404(self.exports, pk=self.kwargs["id"])

    def present(self, export: Export) -> schemas.Export:
        return schemas.Export.of(export, self.result_files(export))


class Exports(ExportView):
    @paged_route("list_exports", schemas.Export, query=ExportQuery)
    def get(self, request: Request) -> HttpResponse:
        """The team's exports, newest first."""
        job_id = self.query(ExportQuery).job
        return self.page(self.exports.filter(sources__job=job_id).distinct() if job_id else self.exports, self.present)

    @route("create_export", {201: schemas.Export}, parameters=[IDEMPOTENCY_KEY], request=ExportSpec)
    def post(self, request: Request) -> HttpResponse:
        """Queue an export. Only `sources` is required."""
        return reply(self.present(submit_export(self.actor, self.body(ExportSpec), self.idempotency_key)), 201)


class ExportDetail(ExportView):
    @route("get_export", schemas.Export)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The export's status and progress, and its files once it has succeeded."""
        return reply(self.present(self.export))

    @route("delete_export", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete an export that has ended, with its files. What it pushed to the Hub stays there."""
        deletion.delete_ended(self.actor, self.export.id)
        return reply()


class Cancel(ExportView):
    @route("cancel_export", schemas.Export, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """End the export now. What it has already pushed to the Hub stays there."""
        actions.perform(self.actor, "cancel", self.export)
        return reply(self.present(self.export))


class Events(ExportView):
    @paged_route("list_export_events", api.WorkEvent, query=After)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The export's history, in order: statuses, phases and log lines."""
        return self.history(self.export)


class Stream(ExportView):
    @route("stream_export_events", EVENT_STREAM, query=After)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The same events as server-sent events, until the export ends. `Last-Event-ID` resumes."""
        return self.follow(self.export)


class Artifacts(ExportView):
    @route("list_export_artifacts", schemas.Page[api.Artifact])
    def get(self, request: Request, id: str) -> HttpResponse:
        """The export's files; none until it has succeeded."""
        return whole_list(self.result_files(self.export))


class Download(ExportView):
    @route("download_export", ZIP)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The export as one zip file."""
        return self.download(self.export)
