from datetime import timedelta

import pytest
from django.utils import timezone

from tests.support.hosts import HostSide
from tuneyard.jobs.endpoints import warm
from tuneyard.jobs.interactive import maintenance, samples, weights
from tuneyard.jobs.models import Attempt, Host, Quota, Worker
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.spec.interactive import Sample

PATH = "endpoints/support"


def reconcile(later=timedelta(0)):
    maintenance.reconcile(timezone.now() + later)
    warm.reconcile(timezone.now() + later)


@pytest.fixture
def side(ada, machine):
    """Of the host that was made with no request. It has not loaded yet."""
    ada.call(
        "POST", "endpoints", {"name": "support", "model": machine.complete(ada.validated_job()), "keep_warm": True}
    )
    assert Host.objects.get().is_warm
    reconcile(2 * maintenance.UNWANTED_LIFETIME)
    assert ada.call("GET", PATH)["status"] == "waiting"
    return HostSide(machine)


def test_it_stays_loaded_and_gives_way_to_nothing_until_it_is_no_longer_kept_warm(ada, side, settings):
    settings.IDLE_SECONDS = 0

    side.poll()

    side.host.refresh_from_db()
    assert (side.news["may_stop"], side.host.preemptible, side.host.priority) == (False, False, Host.Priority.NORMAL)
    assert ada.call("GET", PATH)["status"] == "loaded"
    assert side.news["serves"]

    ada.call("PATCH", PATH, {"keep_warm": False})
    reconcile()
    side.poll()

    assert (side.news["may_stop"], ada.call("GET", PATH)["status"]) == (True, "unloaded")


def test_another_host_follows_one_that_was_lost(side):
    side.poll()
    side.attempt.finish("failed", retry=True)

    reconcile()

    assert [(host.status, host.is_warm) for host in Host.objects.order_by("created_at")] == [
        ("failed", False),
        ("queued", True),
    ]


def test_a_model_that_cannot_be_loaded_is_tried_again_only_after_a_pause(ada, side):
    side.attempt.finish("failed", message="It is damaged.")

    reconcile()
    assert "It is damaged. It is tried again" in ada.call("GET", PATH)["waiting_reason"]
    assert Host.objects.count() == 1

    reconcile(2 * warm.PAUSE_AFTER_FAILING)
    assert Host.objects.filter(status="queued", is_warm=True).count() == 1


def test_it_leaves_a_worker_that_is_drained(machine, side):
    side.poll()
    Worker.objects.filter(pk=machine.id).update(draining=True)

    reconcile()

    assert side.host.attempts.get().order == "yield"


def test_a_team_with_no_hours_left_is_told_why_it_waits(ada, machine):
    job_id = machine.complete(ada.validated_job())
    Quota.objects.update_or_create(team=ada.team, defaults={"gpu_hours": 0})
    ada.call("POST", "endpoints", {"name": "support", "model": job_id, "keep_warm": True})

    reconcile()

    assert not Host.objects.exists()
    assert "allows no GPU time" in ada.call("GET", PATH)["waiting_reason"]


@pytest.mark.parametrize("outcome", ["failed", "stopped"])
def test_a_waiting_job_does_not_get_the_device_when_the_host_is_replaced(ada, machine, side, outcome):
    side.poll()
    machine.take(ada.validated_job())
    waiting = ada.validated_job()

    side.attempt.finish(outcome, retry=True)
    Worker.objects.update(last_seen_at=timezone.now())
    schedule(timezone.now())

    assert not Attempt.objects.filter(job=waiting).exists()
    assert Attempt.objects.filter(host__is_warm=True, ended_at=None).count() == 1


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_switch_to_another_base_takes_the_device_once_the_replies_have_ended_or_are_overdue(
    ada, machine, side, is_answered
):
    def order(later=timedelta(0)):
        reconcile(later)
        Worker.objects.update(last_seen_at=timezone.now())
        schedule(timezone.now())
        return side.host.attempts.get().order

    whole = machine.complete(ada.validated_job(tuning={"type": "full"}))
    machine.take(ada.validated_job())
    samples.submit(ada.membership, weights.base_model(ada.membership, "tiny"), Sample(prompt=[1, 2]))
    [errand] = side.poll()

    ada.call("PATCH", PATH, {"model": whole})

    assert order() == ""
    if is_answered:
        side.answer(errand)
    assert order(timedelta(0) if is_answered else warm.TIME_TO_FINISH) == "yield"
