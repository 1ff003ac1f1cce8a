"""Preemption and draining, with real trainers on one CPU slot."""

import pytest

from tests.support.platforms import Embedded, signed_in
from tests.support.processes import wait_for
from tests.support.rest import chat_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def platform(tmp_path, tiny_model):
    platform = Embedded(tmp_path, tiny_model.parent)
    try:
        yield platform.start()
    finally:
        platform.program.kill()


def test_a_job_that_is_preempted_and_then_drained_loses_no_step(platform):
    rest, admin = platform.rest, platform.credentials
    dataset = rest.upload(chat_rows())
    low = rest.submit(dataset, resources={"priority": "low", "preemptible": True}, training={"max_steps": 100_000})
    rest.wait(low, lambda job: job["step"] > 0)

    urgent = rest.submit(dataset, resources={"priority": "high"}, training={"max_steps": 2}, evaluation={"fraction": 0})
    rest.succeeded(urgent)
    yielded_at = min(item["step"] for item in rest.all(f"jobs/{low}/checkpoints"))
    rest.wait(low, lambda job: job["step"] > yielded_at)

    [worker] = rest.all("workers")
    assert worker["devices"][0]["work_id"] == low
    with signed_in(platform.url, admin["username"], admin["password"]) as browser:
        assert browser.post(f"/fleet/workers/{worker['id']}/drain", data={"hand_back": ""}).status_code == 302
    wait_for(lambda: rest.all("workers")[0]["status"] == "drained", "the drain")

    job = rest.wait(low, lambda job: "being drained" in (job["waiting_reason"] or ""))
    assert [entry["step"] for entry in rest.all(f"jobs/{low}/metrics")] == list(range(1, job["step"] + 1))
    assert sorted(item["step"] for item in rest.all(f"jobs/{low}/checkpoints")) == [yielded_at, job["step"]]
    assert "higher priority" in rest.log(low)
    assert job["queue_place"] == 1
    assert rest.call("GET", "usage")["gpu_hours_by_type"]["CPU"] > 0
