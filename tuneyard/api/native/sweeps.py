"""Sweeps: starting one, following it, and ending it."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.openapi import paged_route, route
from tuneyard.api.native.work import IDEMPOTENCY_KEY, WorkView
from tuneyard.jobs.sweeps import report, rounds
from tuneyard.jobs.sweeps.submit import submit_sweep
from tuneyard.spec.sweep import Sweep, SweepSpec


class SweepView(WorkView):
    def own_id(self, id: str) -> str:
        return get_object_or_404(self.actor.team.sweeps, pk=id).id

    def sweep_reply(self, id: str, status: int = 200) -> HttpResponse:
        [shown] = report.describe([get_object_or_404(report.sweeps_of(self.actor.team), pk=id)])
        return reply(shown, status)


class Sweeps(SweepView):
    @paged_route("list_sweeps", Sweep)
    def get(self, request: Request) -> HttpResponse:
        """The team's sweeps, newest first."""
        sweeps, next_url = self.paginate(report.sweeps_of(self.actor.team), size=20)
        return reply(schemas.Page[Sweep](results=report.describe(sweeps), next=next_url))

    @route("create_sweep", {201: Sweep}, parameters=[IDEMPOTENCY_KEY], request=SweepSpec)
    def post(self, request: Request) -> HttpResponse:
        """Search for better settings. Only `job` is required."""
        return self.sweep_reply(submit_sweep(self.actor, self.body(SweepSpec), self.idempotency_key).id, 201)


class SweepDetail(SweepView):
    @route("get_sweep", Sweep)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The sweep's trials, with their settings and scores, and its best job once it has succeeded."""
        return self.sweep_reply(id)

    @route("delete_sweep", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete a sweep that has ended, with its trials. Its best job stays."""
        rounds.delete(self.actor, self.own_id(id))
        return reply()


class Cancel(SweepView):
    @route("cancel_sweep", Sweep, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """End the sweep and its trials now."""
        rounds.cancel(self.actor, self.own_id(id))
        return self.sweep_reply(id)
