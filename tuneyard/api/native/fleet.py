"""The fleet, and the team's share of it."""

from django.http import HttpResponse
from django.utils import timezone
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native import schemas
from tuneyard.api.native.base import TeamView, whole_list
from tuneyard.api.native.openapi import route
from tuneyard.jobs.fleet import overview
from tuneyard.jobs.quotas import defaults, usage_report


class Workers(TeamView):
    @route("list_workers", schemas.Page[overview.ListedWorker])
    def get(self, request: Request) -> HttpResponse:
        """Every worker, its devices and what runs on them. Another team's work shows only as busy."""
        return whole_list(overview.describe(self.actor, overview.workers()))


class Usage(TeamView):
    @route("get_usage", usage_report.TeamUsage)
    def get(self, request: Request) -> HttpResponse:
        """The team's GPUs, GPU-hours and storage, each beside its quota."""
        return reply(usage_report.report(self.actor.team_id, timezone.now()))


class Defaults(TeamView):
    @route("get_job_defaults", defaults.JobDefaults)
    def get(self, request: Request) -> HttpResponse:
        """What the team's jobs get where they say nothing."""
        return reply(defaults.of(self.actor.team_id))

    @route("set_job_defaults", defaults.JobDefaults, request=defaults.JobDefaults)
    def put(self, request: Request) -> HttpResponse:
        """For the team's owners. Jobs that have been submitted keep theirs."""
        defaults.change(self.actor, given := self.body(defaults.JobDefaults))
        return reply(given)
