"""An attempt on two machines, driven through the workers' routes."""

import pytest
from django.utils import timezone

from tests.support.server import Machine, Run, streamed
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.models import Attempt, Charge, Job, Quota, Worker
from tuneyard.jobs.scheduling.passes import schedule

CONTACT = {"name": "one", "interface": "ib0", "address": "10.0.0.1", "link_port": 1000, "trainer_port": None}


@pytest.fixture
def machines(home, tiny_model):
    found = [Machine(tiny_model.parent, name) for name in ("a", "b", "c")]
    Worker.objects.update(network="rack")
    return {machine.id: machine for machine in found}


@pytest.fixture
def job_id(ada, machines):
    return ada.validated_job(resources={"gpus": 2, "machines": 2, "strategy": "fsdp2"})


@pytest.fixture
def take(machines, job_id):
    def take(count=None):
        Job.objects.update(not_before=None)
        Worker.objects.update(last_seen_at=timezone.now())
        schedule(timezone.now())
        live = Attempt.objects.filter(ended_at=None).order_by("machine")[:count]
        runs = [
            Run(machines[row.worker_id].call("POST", f"workers/{row.worker_id}/attempts/{row.id}/accept"))
            for row in live
        ]
        for run in runs:
            run.report()
        return runs

    return take


def slices(*ranks):
    return {f"optimizer/__{rank}_0.distcp": b"moments" for rank in ranks}


def save(runs, step):
    for place, run in enumerate(runs):
        run.commit("checkpoint", step, contents=slices(2 * place, 2 * place + 1) | {f"model-{place}": b"weights"})


def ends(ada, job_id):
    return [(item["worker"], item["end_reason"]) for item in ada.call("GET", f"jobs/{job_id}/attempts")["results"]]


def log(ada, job_id):
    return "\n".join(item.get("message", "") for item in ada.call("GET", f"jobs/{job_id}/events")["results"])


def test_members_learn_each_others_contacts_once_all_have_given_one(take):
    first, second = take()

    assert first.report(contact=CONTACT)["members"] == []
    assert [item["name"] for item in second.report(contact=CONTACT | {"name": "two"})["members"]] == ["one", "two"]


def test_a_checkpoint_exists_once_every_member_has_stored_its_part(ada, job_id, take):
    first, second = take()

    first.commit("checkpoint", 5, contents={"model-0": b"a"})
    assert ada.checkpoints(job_id) == {}
    part = second.store("checkpoint", 5, contents={"model-1": b"b"})
    for _ in range(2):
        second.call("POST", "commit", part)

    [checkpoint] = ada.call("GET", f"jobs/{job_id}/checkpoints")["results"]
    assert [file["name"] for file in checkpoint["files"]] == ["model-0", "model-1"]


def test_the_job_succeeds_with_its_last_member_and_nothing_is_tidied_from_under_it(ada, job_id, take):
    first, second = take()
    first.commit("result", 9, contents={"model-0": b"a"})
    first.finish("succeeded")
    retention.tidy(job_id)
    assert ada.job(job_id)["status"] == "running"

    second.call("POST", "commit", {"manifest": {"kind": "result", "step": 9, "files": []}})
    second.finish("succeeded")

    assert ada.job(job_id)["status"] == "succeeded"
    [artifact] = ada.call("GET", f"jobs/{job_id}/artifacts")["results"]
    assert streamed(ada.client.get(artifact["url"])) == b"a"
    assert Charge.objects.count() == 2


def test_a_failure_is_blamed_on_its_member_and_counts_once_though_another_reports_first(ada, job_id, take):
    first, second = runs = take()
    save(runs, 5)

    first.finish("failed", code="member_lost", retry=True)
    assert (second.report()["order"], ada.job(job_id)["status"]) == ("abandon", "running")
    second.finish("failed", code="disk_full", message="The disk is full.", retry=True)

    assert "An attempt failed. On b: The disk is full. The job will continue from step 5." in log(ada, job_id)
    assert Job.objects.get().failure_count == 1
    take()
    assert ends(ada, job_id) == [("a", "member_lost"), ("b", "failed"), ("a", None), ("c", None)]


def test_an_error_of_the_users_fails_the_job(ada, job_id, take):
    first, second = take()

    second.finish("failed", code="not_finite")
    first.finish("stopped")

    assert ada.job(job_id)["error"]["code"] == "not_finite"


def test_a_member_that_fails_before_another_has_accepted_ends_both(ada, job_id, take):
    [first] = take(1)

    first.finish("failed", retry=True)

    assert (ada.job(job_id)["status"], ends(ada, job_id)) == ("queued", [("a", "failed"), ("b", "member_lost")])


def test_a_worker_that_stops_has_the_others_save_and_costs_no_try(ada, job_id, take):
    first, second = take()

    second.call("POST", "finish", {"outcome": "stopped", "reason": "worker_stopped"})
    assert first.report()["order"] == "yield"
    first.finish("stopped")

    assert "Stopped on b. Its worker was stopped, and handed it back." in log(ada, job_id)
    assert Job.objects.get().failure_count == 0


def pause(ada, job_id, runs):
    ada.call("POST", f"jobs/{job_id}/pause")
    assert {run.report()["order"] for run in runs} == {"pause"}
    for run in runs:
        run.finish("stopped")


def resumed_files(run):
    return {file["name"] for file in run.assignment["checkpoints"][0]["files"]}


def test_a_member_fetches_only_its_own_slices_unless_the_number_of_machines_has_changed(ada, job_id, take):
    save(runs := take(), 5)
    assert "pause it" in ada.refusal("POST", f"jobs/{job_id}/resume?machines=3", status=409)["message"]
    pause(ada, job_id, runs)
    ada.call("POST", f"jobs/{job_id}/resume")

    runs = take()
    assert resumed_files(runs[1]) == {"model-0", "model-1", *slices(2, 3)}

    pause(ada, job_id, runs)
    assert ada.call("POST", f"jobs/{job_id}/resume?machines=3")["spec"]["resources"]["machines"] == 3
    assert [resumed_files(run) for run in take()] == [{"model-0", "model-1", *slices(0, 1, 2, 3)}] * 3


def test_another_number_of_machines_is_refused_for_zeros_checkpoints_and_beyond_the_quota(ada, job_id, take):
    Quota.objects.create(team=ada.team, gpus=4)
    assert "This takes 6 GPUs" in ada.refusal("POST", f"jobs/{job_id}/resume?machines=3")["message"]

    for place, run in enumerate(runs := take()):
        run.commit("checkpoint", 5, contents={f"optimizer-{place + 1}-of-2.pt": b"moments"})
    pause(ada, job_id, runs)

    assert "start_from" in ada.refusal("POST", f"jobs/{job_id}/resume?machines=1", status=409)["message"]
    assert (ada.job(job_id)["status"], Job.objects.get().machines) == ("paused", 2)


def test_each_machine_has_its_own_samples_and_a_slow_one_shows_on_the_page(ada, job_id, take):
    first, second = take()
    speeds = {"loss": 1, "machine_speed/1": 1, "machine_speed/2": 0.4}
    first.report({"type": "step", "step": 1, "metrics": speeds}, {"type": "machine", "host": {"cpu_percent": 1}})
    second.report(*({"type": "machine", "machine": 2, "host": {"cpu_percent": load}} for load in (2, 3)))

    samples = ada.call("GET", f"jobs/{job_id}/machine?machine=2")["results"]
    assert [sample["host"]["cpu_percent"] for sample in samples] == [2, 3]
    assert ">Slow</span> 40%" in ada.browser().get(f"/jobs/{job_id}").text


def test_a_member_that_keeps_its_result_after_a_failure_does_not_leave_the_others_waiting(ada, job_id, take):
    first, second = take()
    second.commit("result", 9, contents={"model-1": b"b"})

    second.call("POST", "finish", {"outcome": "succeeded", "is_abrupt": True})

    assert first.report()["order"] == "abandon"
    first.commit("result", 9, contents={"model-0": b"a"})
    first.finish("succeeded")
    assert ada.job(job_id)["status"] == "succeeded"


def test_a_part_that_can_no_longer_make_a_checkpoint_is_not_uploaded(take):
    first, second = take()
    second.commit("checkpoint", 5, contents={"model-1": b"b"})
    second.finish("failed", retry=True)

    first.commit("checkpoint", 5, contents={"model-0": b"a"})

    with pytest.raises(AssertionError, match="member_lost"):
        first.store("checkpoint", 10)
