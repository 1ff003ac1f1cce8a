"""API keys. `test_routes` has who may call what."""

from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from tuneyard.platform.models import ApiKey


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


def test_a_viewer_runs_no_code_by_any_route(ada, machine):
    reward = {"type": "python", "source": "reward = max"}
    spec = ada.spec(method="grpo", grpo={"rewards": [reward]})
    trial = {"reward": reward, "row": {"prompt": "1+1"}, "completion": "2"}
    ada.team.memberships.update(role="viewer")

    for route, body in [("jobs/preflight", spec), ("rewards/test", trial)]:
        assert ada.refusal("POST", route, body, status=403)["code"] == "viewer"
