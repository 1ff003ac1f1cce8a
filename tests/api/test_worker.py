"""Reports and heartbeats that arrive together, and so share a batch beneath their views."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from tests.support.hosts import HostSide, Loop
from tests.support.server import Caller, Machine
from tuneyard.api import worker
from tuneyard.jobs.attempts import reports
from tuneyard.jobs.fleet import heartbeats
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Attempt, Job, Worker, WorkerToken
from tuneyard.spec.worker import Report, WorkerState

GO_ON = {"order": None, "members": []}


def together(module, *items):
    return [reply and reply.model_dump() for reply in module.record(list(items))]


def body(*steps, **fields):
    sent = [{"number": step, "body": {"type": "step", "step": step, "metrics": {"loss": step}}} for step in steps]
    return {"events": sent, **fields}


def report(run, *steps, **fields):
    return Attempt.objects.get(pk=run.assignment["attempt_id"]), Report.model_validate(body(*steps, **fields))


def beat(machine, token=None, arrived_at=None, **changes):
    state = WorkerState.model_validate(machine.state | changes)
    return heartbeats.Heartbeat(machine.id, (token or machine.row).id, state, arrived_at or timezone.now())


@pytest.fixture
def runs(ada, machine):
    dataset = ada.upload()
    return [machine.take(ada.validated_job(datasets=[dataset])) for _ in range(2)]


def job_of(run):
    return Job.objects.get(pk=run.assignment["work_id"])


def steps_of(run):
    return list(events.steps(job_of(run)).values_list("step", flat=True))


def test_reports_are_stored_once_renew_their_leases_and_carry_orders_in_the_queries_of_one(ada, runs):
    first, second = runs
    ada.call("POST", f"jobs/{job_of(second).id}/pause")
    one, three = report(first, 1, 2), [report(first, 2, 3), report(second, 1), report(first, 2, 3)]
    with CaptureQueriesContext(connection) as alone:
        together(reports, one)
    leases = dict(Attempt.objects.values_list("pk", "lease_expires_at"))

    with CaptureQueriesContext(connection) as both:
        replies = together(reports, *three)

    assert replies == [GO_ON, GO_ON | {"order": "pause"}, None]
    # Six statements, within a savepoint.
    assert len(alone) == len(both) == 6 + 2
    assert (steps_of(first), steps_of(second), job_of(first).step) == ([1, 2, 3], [1], 3)
    for job in map(job_of, runs):
        assert sorted(job.events.values_list("number", flat=True)) == list(range(1, job.last_event + 1))
    assert all(attempt.lease_expires_at > leases[attempt.id] for attempt in Attempt.objects.all())


def test_a_batch_leaves_out_an_attempt_that_ended_after_it_was_authenticated(runs):
    live, ended = runs
    batch = [report(ended, 1), report(live, 1, devices_released=True)]
    ended.finish("stopped")

    assert together(reports, *batch) == [None, GO_ON]
    assert (steps_of(live), steps_of(ended)) == ([1], [])
    assert Attempt.objects.get(ended_at=None).devices_released_at


def test_a_report_without_a_good_token_or_body_stores_nothing(runs):
    live, ended = runs
    ended.finish("stopped")

    def status(token, sent):
        return Caller(token, "/api/worker/v1").send("POST", "attempt/report", sent).status_code

    assert (status(ended.token, body(1)), status(live.token, b"{")) == (409, 400)
    assert status(live.token + "x", body(1)) == status("", body(1)) == 401
    WorkerToken.objects.update(revoked=True)
    assert status(live.token, body(1)) == 401
    assert steps_of(live) == steps_of(ended) == []


def test_heartbeats_get_the_replies_that_each_would_alone(machine, runs, tiny_model):
    idle = Machine(tiny_model.parent, name="idle")
    state = {
        "running": [*(run.assignment["attempt_id"] for run in runs), "attempt_old"],
        "kept": ["job_gone"],
        "ram_gib": 7,
    }
    Worker.objects.update(last_seen_at=None)

    replies = together(heartbeats, beat(machine, **state), beat(idle, models=[]))

    seen = {row.name: (row.online, row.ram_gib, len(row.model_keys)) for row in Worker.objects.all()}
    assert seen == {"machine": (True, 7, 1), "idle": (True, 512, 0)}
    assert replies == [machine.beat(**state), idle.beat(models=[])]
    assert (replies[0]["stale"], replies[0]["forget"]) == (["attempt_old"], ["job_gone"])


def test_a_heartbeat_with_the_wrong_token_or_instance_changes_nothing(machine, tiny_model):
    idle = Machine(tiny_model.parent, name="idle")
    Worker.objects.update(last_seen_at=None)

    assert together(heartbeats, beat(idle, token=machine.row), beat(idle, instance="second")) == [None] * 2
    machine.refusal("POST", f"workers/{idle.id}/heartbeat", idle.state, 404)
    idle.refusal("POST", "workers/%00/heartbeat", idle.state, 404)
    WorkerToken.objects.update(revoked=True)
    idle.refusal("POST", f"workers/{idle.id}/heartbeat", idle.state, 401)
    assert not Worker.objects.exclude(last_seen_at=None).exists()


def test_a_heartbeat_that_was_held_up_does_not_end_attempts_that_have_reported_since(machine, runs):
    together(heartbeats, beat(machine, running=[], arrived_at=timezone.now() - timedelta(minutes=1)))
    assert Attempt.objects.filter(ended_at=None).count() == 2

    together(heartbeats, beat(machine, running=[]))
    assert not Attempt.objects.filter(ended_at=None).exists()


def test_a_batch_leaves_out_a_heartbeat_that_ends_an_attempt_since_that_waits_for_a_lock(machine, runs, tiny_model):
    idle = Machine(tiny_model.parent, name="idle")

    assert together(heartbeats, beat(machine, running=[]), beat(idle)) == [None, idle.beat()]
    assert Attempt.objects.filter(ended_at=None).count() == 2


def test_a_batch_leaves_out_the_reports_of_hosts_since_they_wait_for_the_locks_of_their_runs(ada, machine):
    Loop(ada)
    sent = report(HostSide(machine).attempt)

    assert together(reports, sent, sent) == [None, None]
    assert together(reports, sent) == [GO_ON]


def batch_of_views(view, calls, **arguments):
    """What each request's batch gives it. None sends it on to be handled alone."""
    views = [view(kwargs=arguments, token=token, message=message) for token, message in calls]
    return [reply and reply.model_dump() for reply in view._record_batch(views)]


def test_a_batch_checks_each_requests_token(runs):
    sent = Report.model_validate(body(1))
    calls = [(runs[0].token, sent), (runs[0].token + "x", sent), (runs[1].token, sent)]

    WorkerToken.objects.update(revoked=True)
    assert batch_of_views(worker.Report, calls) == [None] * 3
    WorkerToken.objects.update(revoked=False)
    assert batch_of_views(worker.Report, calls[:2]) == [None] * 2
    assert [steps_of(run) for run in runs] == [[], []]

    assert batch_of_views(worker.Report, calls) == [GO_ON, None, GO_ON]
    assert [steps_of(run) for run in runs] == [[1], [1]]


@pytest.mark.parametrize("route", ["attempt/report", "workers/worker_x/heartbeat"])
def test_a_stranger_with_a_bad_body_is_told_only_that_the_token_is_wrong(db, route):
    assert Caller("wrong", "/api/worker/v1").send("POST", route, b"{").status_code == 401
