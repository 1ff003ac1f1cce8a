"""Every route of the URL table, with every method, as every kind of caller.

A route that is not listed here is held to the strictest rule: a team's own may read it, and only its members change it.
A rightful caller must get through too, so a new route fails until `support.estate` can make a sound request for it.
"""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from urllib.parse import urlencode

import pytest
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone

from tests.support.estate import MARKUP, TRAINING, Estate, bodies, paths_to, queries
from tests.support.routes import all_routes
from tests.support.server import Machine, streamed
from tuneyard.platform.models import ApiKey, User
from tuneyard.spec.rewards import UNSANDBOXED_VARIABLE

pytestmark = pytest.mark.slow


class Rank(IntEnum):
    ANYONE = 0
    VIEWER = 1
    MEMBER = 2
    OWNER = 3
    SITE_ADMIN = 4
    WORKER = 5
    ATTEMPT = 6
    SCRAPER = 7


# The first match counts.
NEEDS = {
    Rank.ANYONE: [
        *("* /", "* /favicon.ico", "* /healthz", "* /examples/*", "* /api/", "* /api/docs", "* /api/schema"),
        *("* /sign-in*", "* /sign-out", "* /admin/login/", "* /admin/logout/"),
        # Their address is the credential.
        *("* /invitations/*", "* /storage/*"),
    ],
    Rank.SCRAPER: ["* /metrics"],
    Rank.ATTEMPT: ["* /api/worker/v1/attempt/*"],
    Rank.WORKER: ["* /api/worker/*"],
    Rank.SITE_ADMIN: ["* /admin/*", "* /fleet/*", "* /usage/teams*", "* /team/new"],
    Rank.OWNER: [
        *("* /team/invitations*", "* /team/members/*", "* /team/audit", "* /api/v1/audit*", "* */webhooks*"),
        *("PUT /api/v1/job-defaults", "* /usage/defaults"),
    ],
    Rank.MEMBER: ["GET /jobs/new", "GET /evaluations/new", "GET /jobs/{id}/exports/new", "GET /datasets/{id}/teacher"],
    Rank.VIEWER: [
        *("GET *", "* /account*", "* /team/switch", "* /datasets/{id}/preview", "* /v1/"),
        *(
            f"POST /api/v1/{route}"
            for route in ("jobs/preflight", "datasets/estimate", "datasets/{id}/preview", "rewards/test")
        ),
        "POST /v1/fine_tuning/alpha/graders/*",
        *(f"* {TRAINING}/{route}" for route in ("healthz", "telemetry", "client/*", "session_heartbeat", "get_info")),
        *(f"* {TRAINING}/{route}" for route in ("retrieve_future", "weights_info")),
    ],
}
NOT_OFFERED = ["*/search", "*/publish", "copy_weights", "external_weights_upload_start", "{route}"]
NEEDS[Rank.VIEWER] += [f"* {TRAINING}/{route}" for route in NOT_OFFERED]
# Where a rightful caller gets an error, which is given only after the caller is let in.
ANSWERS = {
    404: ["* /api/", "* /v1/", "* /admin/{url}", "* /admin/r/*", f"* {TRAINING}/{{route}}"],
    403: ["* /storage/*", "* /admin/autocomplete/"],
    409: [
        *("* /api/v1/uploads/{id}/complete", "* /api/v1/exports/{id}/cancel", "* /api/v1/evaluations/{id}/cancel"),
        *("DELETE /api/v1/storages/{id}", "* /api/v1/storages/{id}/keys"),
    ],
    400: [
        *("POST /v1/files", "* /v1/uploads/{id}/parts", "* /v1/uploads/{id}/complete"),
        *("* /api/worker/*", "* /api/v1/datasets/{id}/copy", f"DELETE {TRAINING}/training_runs/{{run_id}}"),
        *(f"* {TRAINING}/{route}" for route in NOT_OFFERED),
    ],
    503: ["* /v1/chat/completions", "* /v1/completions"],
}
FOR_ENDPOINT_KEYS = ["POST /v1/chat/completions", "POST /v1/completions", "GET /v1/models*"]
_PROGRAMS = ("/api/", "/v1/", "/finetunesdk/", "/metrics")
# Noting that a key was used, and keeping a message for the next page, change nothing of a team's.
_WRITE = re.compile(r'(INSERT INTO|UPDATE|DELETE FROM) (?!"django_session"|"platform_apikey" SET "last_used_at")')


def _look_up(table, method, route, default):
    for value, patterns in table.items():
        if any(fnmatchcase(f"{method} {route.text}", pattern) for pattern in patterns):
            return value
    return default


@dataclass
class Visitor:
    name: str
    rank: Rank = Rank.ANYONE
    token: str = ""
    user: User | None = None
    checks_csrf: bool = False

    def __post_init__(self):
        self.client = Client(self.checks_csrf, raise_request_exception=False)
        if self.user:
            self.client.force_login(self.user)
        self._cookies = self.client.cookies.output(attrs=[], header="", sep=";")

    @classmethod
    def of(cls, name, rank, membership):
        return cls(name, rank, ApiKey.issue(membership, "walk")[1], membership.user)

    def reaches(self, needs, route):
        if route.text.startswith(_PROGRAMS):
            has_credential = self.token or (self.user and route.text.startswith("/api/v1/"))
        else:
            has_credential = self.user
        # Only people's ranks include those below.
        is_enough = needs <= self.rank <= Rank.SITE_ADMIN or needs == self.rank
        return needs == Rank.ANYONE or bool(has_credential and is_enough)

    def send(self, method, path, body):
        """The response, with its text in `said` and the statements that it wrote, which are undone, in `writes`."""
        kind, data = "application/json", body if isinstance(body, bytes) else json.dumps(body)
        if method == "GET":
            path, data = f"{path}?{urlencode(body)}", ""
        elif not path.startswith(_PROGRAMS):
            kind, data = "application/x-www-form-urlencoded", urlencode(body)
        headers, writes = {"Authorization": f"Bearer {self.token}", "Cookie": self._cookies}, []

        def note(execute, sql, *rest):
            writes.extend([sql[:60]] if _WRITE.match(sql) else [])
            return execute(sql, *rest)

        with transaction.atomic(), connection.execute_wrapper(note):
            response = self.client.generic(method, path, data, kind, headers=headers)
            is_table = response.streaming and "csv" in response["Content-Type"]
            is_file = response.streaming or response.get("Content-Type", "").startswith("image/png")
            said = streamed(response).decode() if is_table else "" if is_file else response.text
            transaction.set_rollback(True)
        response.writes, response.said = writes, said
        return response


def is_turned_away(response):
    to_sign_in = response.get("Location", "").startswith(("/sign-in", "/admin/login"))
    return not response.writes and (to_sign_in or response.status_code in (401, 403, 405))


class Walk:
    def __init__(self, models):
        self.faults, self.shown = [], set()
        self.machine = machine = Machine(models, f"machine{MARKUP}", count=4)
        self.ours, self.theirs = ours, theirs = Estate("ada", machine), Estate("grace", machine)
        self.other_worker = Visitor("another worker", Rank.WORKER, Machine(models, "second").token)
        owner, member, viewer = ours.owner.membership, ours.join("member", "member"), ours.join("viewer", "viewer")
        root = Visitor.of("a site admin", Rank.SITE_ADMIN, ours.join("root", "member"))
        User.objects.filter(username="root").update(is_superuser=True, is_staff=True)
        revoked, revoked_token = ApiKey.issue(owner, "revoked")
        ApiKey.objects.filter(pk=revoked.pk).update(revoked_at=timezone.now())
        self.owner = Visitor.of("an owner", Rank.OWNER, owner)
        self.outsider = Visitor.of("another team", Rank.OWNER, theirs.owner.membership)
        self.application = Visitor("a key for endpoints", token=ApiKey.issue(owner, "app", endpoints_only=True)[1])
        self.other_site = Visitor("another site's form", user=root.user, checks_csrf=True)
        # Those with the least right first: the first that reaches a route is its control.
        self.visitors = [
            Visitor("nobody"),
            Visitor("a revoked key", token=revoked_token),
            Visitor("a read-only key", Rank.VIEWER, ApiKey.issue(member, "reader", read_only=True)[1]),
            Visitor("a viewer's key", Rank.VIEWER, ApiKey.issue(viewer, "walk")[1]),
            Visitor("a viewer's browser", Rank.VIEWER, user=viewer.user),
            Visitor.of("a member", Rank.MEMBER, member),
            self.owner,
            root,
            Visitor("a worker's token", Rank.WORKER, machine.token),
            Visitor("an attempt's token", Rank.ATTEMPT, ours.host.attempt.token),
            Visitor("Prometheus", Rank.SCRAPER, "scraper"),
        ]

    def expect(self, holds, who, method, path, response, what=""):
        if not holds:
            said = what or (response.writes, response.said[:150] if "json" in response.get("Content-Type", "") else "")
            self.faults.append(f"{who.name}: {method} {path} gave {response.status_code} {said}")

    def _bodies(self, route, method, caller):
        if method == "GET":
            return [queries(self.ours).get(route.text, {})]
        return [{}] if method == "DELETE" else bodies(caller, self.ours).get(route.text, [{}])

    def visit(self, route, method):
        needs, paths = _look_up(NEEDS, method, route, Rank.MEMBER), paths_to(route, method, self.ours, self.machine)
        sound = self._bodies(route, method, self.ours)
        allowed = [visitor for visitor in self.visitors if visitor.reaches(needs, route)]
        # A key is its maker's own.
        control = self.owner if route.noun == "keys" else allowed[0]
        if not self._control(control, route, method, paths, sound) or needs == Rank.ANYONE:
            return
        refused = [visitor for visitor in self.visitors if visitor not in allowed]
        if not route.text.startswith(_PROGRAMS) and method not in ("GET", "POST"):
            # A page takes these like a POST, if at all. The strongest of those refused stands for the rest.
            refused = [visitor for visitor in refused if visitor.user][-1:] or refused[:1]
        for visitor in refused + [self.other_site] * (method != "GET"):
            response = visitor.send(method, paths[0], sound[0])
            self.expect(is_turned_away(response), visitor, method, paths[0], response)
        response = self.application.send(method, paths[0], sound[0])
        is_let_in = _look_up({True: FOR_ENDPOINT_KEYS}, method, route, False)
        holds = (
            not response.writes and self.ours.trained not in response.said if is_let_in else is_turned_away(response)
        )
        self.expect(holds, self.application, method, paths[0], response)
        if "worker_id" in route.parameters:
            response = self.other_worker.send(method, paths[0], sound[0])
            self.expect(response.status_code == 404, self.other_worker, method, paths[0], response)
        self._visit_as_another_team(route, method, needs, paths)

    def _control(self, visitor, route, method, paths, sound):
        """False when the route does not take the method."""
        for body in sound:
            response = visitor.send(method, paths[0], body)
            if response.status_code == 405:
                return False
            got_through = response.status_code < 400 and (visitor.rank == Rank.ANYONE or not is_turned_away(response))
            listed = _look_up(ANSWERS, method, route, None)
            self.expect(got_through or response.status_code == listed, visitor, method, paths[0], response)
            self._inspect(visitor, method, paths[0], response)
        for path in paths[1:] if method == "GET" else []:
            self._inspect(visitor, method, path, visitor.send(method, path, {}))
        return True

    def _inspect(self, visitor, method, path, response):
        """Users' text stays text, and a page needs nothing that its policy forbids."""
        faults = re.findall("<x-markup>", str(response.headers))
        if "html" in response.get("Content-Type", "") and response.said:
            inline = r"<x-markup>|<style|<script(?![^>]*(?: src=|application/json))|<\w[^<>]* (?:style|on[a-z]+)=\""
            faults += re.findall(inline, response.said)
            faults += [] if "default-src 'none'" in response.get("Content-Security-Policy", "") else ["no policy"]
            self.shown |= {path} if self.ours.is_shown_in(response.said.split("</header>", 1)[-1]) else set()
        self.expect(not faults and response.status_code != 500, visitor, method, path, response, faults)

    def _visit_as_another_team(self, route, method, needs, paths):
        own_path, visitor = paths_to(route, method, self.theirs, self.machine)[0], self.outsider
        probes = self._bodies(route, method, self.theirs)
        own_body = (queries(self.theirs).get(route.text) if method == "GET" else None) or {}
        if method != "GET":
            own_body = bodies(self.theirs, self.theirs).get(route.text, [{}])[0]
        requests = [(path, own_body) for path in paths if path != own_path] + [(own_path, body) for body in probes]
        if len(route.parameters) > 1 and "{id}" in route.text and self.ours.checkpoint in paths[0]:
            requests.append((own_path.replace(self.theirs.checkpoint, self.ours.checkpoint), own_body))
        for path, body in requests:
            response, asked = visitor.send(method, path, body), f"{path} {body}"
            if not visitor.reaches(needs, route):
                holds = is_turned_away(response)
            elif path != own_path:
                holds = (
                    response.status_code in (400, 404)
                    if path.startswith(("/v1/", TRAINING))
                    else response.status_code == 404
                )
                holds = (holds or "/publish" in path) and not response.writes
            elif method != "GET" and any(id in asked for id in (*self.ours.ids, self.ours.spare_dataset)):
                # A page shows its errors with a 200.
                is_page = not path.startswith(_PROGRAMS) and not response.streaming
                holds = not response.writes and (response.status_code in (400, 404) or is_page)
            else:
                holds = response.status_code != 500
            self.expect(holds, visitor, method, asked, response)
            leaks = self.ours.leaks(response.said, asked)
            self.expect(not leaks, visitor, method, asked, response, leaks)


def test_every_route_lets_in_only_those_it_is_for_and_keeps_their_text_as_text(home, tiny_model, settings, monkeypatch):
    settings.METRICS_TOKEN, settings.CHAT_WAIT_SECONDS = "scraper", 0
    monkeypatch.setenv(UNSANDBOXED_VARIABLE, "1")  # For the one environment here, on a machine with no sandbox.
    settings.HEARTBEAT_SECONDS = settings.LEASE_SECONDS = 600
    walk = Walk(tiny_model.parent)

    for route in all_routes():
        for method in route.methods:
            walk.visit(route, method)

    assert not walk.faults, "\n".join(walk.faults)
    ours = walk.ours
    pages = {"/jobs", "/team", "/team/audit", "/fleet", "/usage/teams", f"/datasets/{ours.dataset}"}
    assert pages | {f"/jobs/{id}" for id in (ours.trained, ours.failed, ours.run_job)} <= walk.shown
