"""Endpoints: making one, switching it and rolling it back. They are called under /v1."""

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.native.base import TeamView
from tuneyard.api.native.openapi import paged_route, route
from tuneyard.jobs.endpoints import changes, report
from tuneyard.spec.endpoint import Endpoint, EndpointChange, EndpointSpec, Rollback


class EndpointView(TeamView):
    def endpoint_reply(self, name: str, status: int = 200) -> HttpResponse:
        return reply(report.describe(get_object_or_404(report.endpoints_of(self.actor.team), name=name)), status)

    def own_name(self, name: str) -> str:
        return get_object_or_404(self.actor.team.endpoints, name=name).name


class Endpoints(EndpointView):
    @paged_route("list_endpoints", Endpoint)
    def get(self, request: Request) -> HttpResponse:
        """The team's endpoints, by name."""
        return self.page(report.endpoints_of(self.actor.team), report.describe, "name", size=20)

    @route("create_endpoint", {201: Endpoint}, request=EndpointSpec)
    def post(self, request: Request) -> HttpResponse:
        """Give a result or a checkpoint a name, which then works as `model` under /v1."""
        return self.endpoint_reply(changes.create(self.actor, self.body(EndpointSpec)).name, 201)


class EndpointDetail(EndpointView):
    @route("get_endpoint", Endpoint)
    def get(self, request: Request, name: str) -> HttpResponse:
        """What the endpoint serves, and its history."""
        return self.endpoint_reply(name)

    @route("update_endpoint", Endpoint, request=EndpointChange)
    def patch(self, request: Request, name: str) -> HttpResponse:
        """Serve other weights under this name, or set `keep_warm`. Replies that have begun end on the old ones."""
        changes.change(self.actor, self.own_name(name), self.body(EndpointChange))
        return self.endpoint_reply(name)

    @route("delete_endpoint", {204: None})
    def delete(self, request: Request, name: str) -> HttpResponse:
        """Delete the name and its history. The weights stay."""
        changes.delete(self.actor, name)
        return reply()


class RollBack(EndpointView):
    @route("roll_back_endpoint", Endpoint, request=Rollback)
    def post(self, request: Request, name: str) -> HttpResponse:
        """Undo the last switch that has not been undone."""
        changes.roll_back(self.actor, self.own_name(name), self.body(Rollback).from_version)
        return self.endpoint_reply(name)
