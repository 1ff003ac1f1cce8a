"""Sends schemathesis's requests to the views in this process, and checks each reply against the schema."""

import json
import logging
import re
import shutil
import traceback
from urllib.parse import quote, urlencode

import requests
import schemathesis
from django.conf import settings
from django.db import connection, transaction
from django.test import Client
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks
from schemathesis.transport.serialization import Binary

from tests.api.contract import cases
from tests.api.contract.confinement import pinned
from tests.api.contract.schema import current_schema
from tests.support import hub
from tests.support.estate import Estate, bodies, paths_to, queries
from tests.support.rest import chat_rows, jsonl
from tests.support.routes import Route
from tests.support.server import Machine, streamed
from tuneyard.jobs.storage.storages import NewStorage, create_storage

CHECKS = [checks.content_type_conformance, checks.response_headers_conformance, checks.response_schema_conformance]
JSON, FORM = "application/json", "multipart/form-data"


class Traces(logging.Handler):
    """The server's log says why it failed, where its reply does not."""

    last = ""

    def emit(self, record):
        if record.exc_info:
            self.last = "".join(traceback.format_exception(record.exc_info[1], limit=-4, chain=False))[-900:]


class Fuzzer:
    def __init__(self, models, origin):
        self.faults, self.sent = {}, 0
        self.schema = schemathesis.openapi.from_dict(current_schema())
        self._origin, self._traces = origin, Traces()
        self._machine = Machine(models, count=4)
        self._estate = estate = Estate("ada", self._machine)
        owner = estate.owner
        owner.call("PUT", f"uploads/{estate.upload}/parts/1", b"x")
        self._queued_export = owner.call("POST", "exports", {"sources": [{"id": estate.trained}]})["id"]
        evaluation = {"models": ["tiny"], "dataset": estate.dataset}
        self._new_evaluation = owner.call("POST", "evaluations", evaluation)["id"]
        second_storage = create_storage(owner.team, NewStorage(name="spare", region="local")).id
        s3 = {"bucket": "own", "endpoint": origin, "access_key_id": "key", "secret_access_key": "secret"}
        self._own_storage = owner.call("POST", "storages", {"name": "own", "region": "local", "s3": s3})["id"]
        self._real = {
            **dict.fromkeys(["id", "job", "start_from"], estate.trained),
            **dict.fromkeys(["dataset", "datasets"], estate.dataset),
            **{
                "model": "tiny",
                "models": "tiny",
                "hub": hub.PUBLIC,
                "region": "local",
                "gpu_type": "H100",
                "encoding": "utf-8",
            },
            **{"storage": second_storage, "checkpoint": estate.checkpoint, "delimiter": ",", "file": "rows.jsonl"},
        }
        self._client = Client(raise_request_exception=False, headers={"Authorization": f"Bearer {owner.token}"})
        self._stored, self._copy = settings.HOME / "storage", settings.HOME / "copy"
        self._files = list(self._stored.rglob("*"))
        shutil.copytree(self._stored, self._copy)
        logging.getLogger().handlers = [self._traces]

    def run(self, operation, seed, effort):
        """Each request that the server accepts is sent again with awkward values, to take those past validation."""
        seen, is_reached = set(), False
        for request in self._requests(operation, seed, effort):
            if self._send(operation, request):
                is_reached = True
                for variant in _awkward_requests(operation, request, seen):
                    self._send(operation, variant)
        if not is_reached:
            self.faults[operation.label] = "No request was accepted. Give it a sound one in tests/support/estate.py."

    def _requests(self, operation, seed, effort):
        places = self._places(operation)
        plain = {"path": places[0], "query": queries(self._estate).get(operation.path, {}), "headers": {}}
        sound = bodies(self._estate, self._estate).get(operation.path, [{}]) if operation.body else [None]
        for place in places:
            for body in sound:
                yield plain | {"path": place, "body": body, "media_type": next(_media_types(operation, body), None)}
        if not (operation.body or operation.query or operation.headers):
            return
        for case in [*cases.covering(operation, seed, 10 * effort), *cases.drawn(operation, seed, effort)]:
            parts = {"query": dict(case.query), "headers": dict(case.headers), "body": _plain(case.body)}
            yield plain | cases.grounded(parts, self._real) | {"media_type": case.media_type}

    def _places(self, operation):
        """The values of the path's parameters, for each thing of its kind."""
        route = Route(operation.path, ())
        pattern = re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", route.text)
        paths = paths_to(route, operation.method.upper(), self._estate, self._machine)
        places = [re.fullmatch(pattern, path).groupdict() for path in paths]
        places = [{key: int(text) if text.isdecimal() else text for key, text in place.items()} for place in places]
        more = {"exports": [self._queued_export], "jobs": [self._estate.run_job], "storages": [self._own_storage]}
        more["evaluations"] = [self._new_evaluation]
        return places + [places[0] | {"id": id} for id in more.get(route.noun, [])]

    def _send(self, operation, request):
        """Whether it was accepted. Its changes are undone, so that no request depends on another."""
        request = pinned(request, self._origin)
        if (prepared := _prepare(operation, request)) is None:
            return False
        self.sent += 1
        self._traces.last = ""
        headers = dict(prepared.headers)
        kind, body = headers.pop("Content-Type", ""), prepared.body or b""
        with transaction.atomic():
            response = self._client.generic(prepared.method, prepared.path_url, body, kind, headers=headers)
            if response.status_code < 400:
                connection.check_constraints()
            transaction.set_rollback(True)
        if prepared.method != "GET" and not all(file.exists() for file in self._files):
            shutil.copytree(self._copy, self._stored, dirs_exist_ok=True)
        if fault := self._fault(operation, prepared, response):
            example = f"{prepared.path_url[:300]} {request['headers']} {body[:700]}"
            self.faults.setdefault(f"{operation.label}: {fault[0]}", f"{fault[1]}\nThe request: {example}")
        return response.status_code < 400

    def _fault(self, operation, prepared, response):
        """A title and the details."""
        # A live job's stream has no end.
        is_endless = "event-stream" in response.get("Content-Type", "")
        content = b"" if is_endless else streamed(response) if response.streaming else response.content
        if response.status_code >= 500:
            why = self._traces.last or content.decode()
            return f"{response.status_code} {why.strip().splitlines()[-1][:50]}", why
        headers = {name.lower(): [value] for name, value in response.items()}
        try:
            reply = schemathesis.Response(response.status_code, headers, content, prepared, 0, False)
            operation.Case(path_parameters=dict.fromkeys(Route(operation.path, ()).parameters, "1")).validate_response(
                reply, checks=CHECKS
            )
        except FailureGroup as group:
            return f"{response.status_code} {group.exceptions[0].title}", f"{group.exceptions[0].message[:600]}"
        return None


def _awkward_requests(operation, request, seen):
    names = {parameter.name for parameter in operation.iter_parameters()}
    for part in ("path", "query", "headers"):
        for name in (name for name in request[part] if name in names):
            for variant in cases.awkward_variants(request[part][name], seen, (part, name)):
                yield request | {part: request[part] | {name: variant}}
    yield from (request | {"body": body} for body in cases.awkward_variants(request["body"], seen))


def _media_types(operation, body):
    kinds = [item.media_type for item in operation.body]
    return (kind for kind in kinds if (kind == JSON) != isinstance(body, bytes))


def _plain(body):
    match body:
        case Binary() | bytes():
            return getattr(body, "data", body).decode("latin-1")
        case dict():
            return {key: _plain(item) for key, item in body.items()}
        case list():
            return [_plain(item) for item in body]
    return body if isinstance(body, str | int | float) else None


def _text(value):
    """Half of a surrogate pair travels as the bytes that a careless client would send."""
    text = value if isinstance(value, str | bytes) else json.dumps(value, default=repr)
    return text if isinstance(text, bytes) else text.encode(errors="surrogatepass")


def _prepare(operation, request):
    """None for what HTTP cannot carry."""
    path = operation.path.format(**{key: quote(_text(value), safe="") for key, value in request["path"].items()})
    pairs = [(key, item) for key, value in request["query"].items() for item in _several(value)]
    query = urlencode([(_text(key), _text(item)) for key, item in pairs])
    headers = {key: _text(value).decode("latin-1") for key, value in request["headers"].items() if key.isascii()}
    body, kind = request["body"], request["media_type"]
    if kind == FORM and isinstance(body, dict):
        # What was generated for the file becomes its name.
        files = {"file": (_text(body["file"]).decode("latin-1"), jsonl(chat_rows(2)))} if "file" in body else {}
        content = {"files": {_text(key).decode("latin-1"): (None, _text(item)) for key, item in body.items()} | files}
    elif kind:
        content = {"data": json.dumps(body, default=repr).encode() if kind == JSON else _text(body)}
        headers["Content-Type"] = kind
    else:
        content = {}
    try:
        return requests.Request(operation.method, f"http://testserver{path}?{query}", headers, **content).prepare()
    except requests.exceptions.InvalidHeader:
        return None


def _several(value):
    return value if isinstance(value, list) else [value]
