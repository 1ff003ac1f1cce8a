"""Keys, and keeping teams apart. These walk the URL table, so that a new route is covered as it is added."""

import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from tests.support.server import Caller, Member
from tuneyard.api.native import urls as api_urls
from tuneyard.frontend import urls as page_urls
from tuneyard.platform.models import ApiKey


@pytest.fixture
def ids(ada, machine):
    dataset = ada.upload()
    trained = machine.complete(ada.validated_job(datasets=[dataset]))
    return {
        "exports": ada.call("POST", "exports", {"sources": [{"id": trained}]})["id"],
        "trained": trained,
        "jobs": ada.validated_job(datasets=[dataset]),
        "datasets": dataset,
        "storages": ada.storage.id,
        "uploads": ada.call("POST", "uploads", {"name": "a", "size": 1})["id"],
    }


def api_routes(ids):
    for pattern in api_urls.urlpatterns:
        route, view = str(pattern.pattern), pattern.callback.view_class
        path = route.replace("<str:id>", ids.get(route.partition("/")[0], "")).replace("<int:number>", "1")
        for method in ("get", "post", "put", "patch", "delete"):
            if hasattr(view, method):
                yield method.upper(), path, view, path != route


def test_no_route_answers_without_a_valid_key(ids, machine):
    for token in ("", "ty_unknown", machine.token):
        for method, path, _, _ in api_routes(ids):
            assert Caller(token, "/api/v1").send(method, path, {}).status_code == 401, path


def test_another_team_sees_nothing_of_ours(ids):
    other = Member("grace")

    for method, path, _, names_ours in api_routes(ids):
        response = other.send(method, path, {})
        assert response.status_code == 404 or not names_ours, path
        assert not [id for id in ids.values() if id in response.text], path
    assert "no dataset" in other.refusal("POST", "jobs", other.spec(datasets=[ids["datasets"]]))["message"]
    for route, body in [
        ("exports", {"sources": [{"id": ids["trained"]}]}),
        ("jobs", other.spec(start_from=ids["trained"])),
    ]:
        assert "no job or checkpoint" in other.refusal("POST", route, body)["message"]
    assert "no storage" in other.refusal("POST", "jobs", other.spec(resources={"storage": ids["storages"]}))["message"]


def test_a_read_only_key_changes_nothing(ada, ids):
    reader = Caller(ApiKey.issue(ada.membership, "reader", read_only=True)[1], "/api/v1")

    for method, path, view, _ in api_routes(ids):
        is_refused = reader.send(method, path, {}).status_code == 403
        assert is_refused == (method != "GET" and not view.changes_nothing), path


def test_pages_need_a_sign_in_and_the_right_team(ada, ids):
    other = Member("grace").browser()
    routes = [str(pattern.pattern) for pattern in page_urls.urlpatterns]

    for route in (route for route in routes if re.match(r"(jobs|datasets)/<id>", route)):
        path = "/" + route.replace("<id>", ids[route.partition("/")[0]])
        assert Client().post(path)["Location"].startswith("/sign-in"), path
        assert other.post(path).status_code == 404, path
        assert ada.browser().post(path).status_code == 200, path


def test_a_key_works_in_either_header_and_notes_its_use(ada):
    assert ApiKey.objects.get().last_used_at is None

    assert Client().get("/api/v1/jobs", headers={"X-API-Key": ada.token}).json() == {"results": [], "next": None}

    assert ApiKey.objects.get().last_used_at is not None
    assert ada.token not in str(ApiKey.objects.values())


@pytest.mark.parametrize(("field", "words"), [("revoked_at", "was revoked"), ("expires_at", "has expired")])
def test_a_key_that_has_ended_says_so(ada, field, words):
    ApiKey.objects.update(**{field: timezone.now() - timedelta(seconds=1)})

    assert words in ada.refusal("GET", "jobs", status=401)["message"]


def test_a_deactivated_users_key_stops_working(ada):
    ada.user.is_active = False
    ada.user.save()

    assert ada.refusal("GET", "jobs", status=401)["code"] == "invalid_key"


def test_a_browser_session_needs_the_csrf_token(ada):
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(ada.user)

    assert browser.get("/api/v1/jobs").status_code == 200
    assert browser.post("/api/v1/storages", {}, "application/json").status_code == 403


def test_a_users_key_is_no_worker_token(ada):
    worker = Caller(ada.token, "/api/worker/v1")

    assert [worker.send("POST", path, {}).status_code for path in ("workers", "attempt/report")] == [401, 401]
