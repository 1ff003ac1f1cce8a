"""`resources.max_hours`, and a team's default for it."""

from datetime import timedelta

import pytest
from django.db.models import F

from tuneyard.jobs.models import Attempt
from tuneyard.platform.models import Role


def limit_of(ada, **resources):
    return ada.job(ada.validated_job(resources=resources))["spec"]["resources"]["max_hours"]


def test_a_teams_default_is_for_new_jobs_that_set_none(ada, machine):
    earlier = ada.validated_job()

    ada.call("PUT", "job-defaults", {"max_hours": 12})

    assert (limit_of(ada), limit_of(ada, max_hours=48)) == (12, 48)
    assert ada.job(earlier)["spec"]["resources"]["max_hours"] is None
    assert ada.browser().post("/usage/defaults", {"max_hours": ""}).status_code == 302
    assert (ada.call("GET", "job-defaults"), limit_of(ada)) == ({"max_hours": None}, None)


def test_only_an_owner_sets_it(ada):
    ada.team.memberships.update(role=Role.MEMBER)

    assert ada.refusal("PUT", "job-defaults", {"max_hours": 1}, status=403)["code"] == "owners_only"


def test_an_attempt_gets_what_the_earlier_ones_have_left(ada, machine):
    job_id = ada.validated_job(resources={"max_hours": 3})
    first = machine.take(job_id)
    Attempt.objects.update(started_at=F("started_at") - timedelta(hours=1))
    first.finish("failed", retry=True)

    second = machine.take(job_id)

    assert [run.assignment["task"]["seconds_left"] for run in (first, second)] == pytest.approx([10_800, 7200], abs=30)
