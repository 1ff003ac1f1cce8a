"""Sums over a history that is long, which here is two jobs."""

import pytest
from django.utils import timezone

from tuneyard.jobs.cleanup.periodic import clean_up
from tuneyard.jobs.models import Checkpoint, Quota, Tally
from tuneyard.jobs.quotas import tallies

GIB = 2**30


@pytest.fixture
def job_ids(ada, machine, monkeypatch):
    monkeypatch.setattr(tallies, "LONG_HISTORY", 2)
    job_ids = [machine.complete(ada.validated_job()) for _ in range(2)]
    Checkpoint.objects.update(size=GIB)
    return job_ids


def gib_stored(ada):
    return ada.call("GET", "usage")["storage_bytes"]["used"] // GIB


def test_they_are_kept_until_the_next_clean_up(ada, machine, job_ids):
    assert (gib_stored(ada), tallies.ended_attempts()) == (2, {("train", "succeeded"): 2})
    machine.complete(ada.validated_job())
    Checkpoint.objects.update(size=GIB)
    assert (gib_stored(ada), tallies.ended_attempts()) == (2, {("train", "succeeded"): 2})

    clean_up(timezone.now())

    assert (gib_stored(ada), tallies.ended_attempts()) == (3, {("train", "succeeded"): 3})


def test_deleting_makes_room_at_once(ada, job_ids):
    spec = ada.spec()
    Quota.objects.create(team=ada.team, storage_gib=1.5)
    assert ada.refusal("POST", "jobs", spec)["code"] == "quota_exceeded"

    ada.call("DELETE", f"jobs/{job_ids[0]}")

    assert ada.call("POST", "jobs", spec)["status"] == "validating"
    assert not Tally.objects.exists()
