from dataclasses import replace

import pytest

from tests.jobs.scheduling.fleets import (
    CHAT,
    FOLDER,
    HIGH,
    export,
    job,
    machine,
    planned,
    reason,
    running,
    starts,
    told,
    victim,
)


def roomy(name="one", **fields):
    return machine(name, **{"ram_gib": 100, "free_ram_gib": 50} | fields)


def test_an_export_takes_no_device_and_does_not_wait_for_the_jobs_before_it():
    result = planned([job(gpus=2), job("b"), export()], [roomy(free=[], models=[])], running(gpus=2))

    assert starts(result)["x"] == ("one", "export")


def test_a_worker_runs_one_export_at_a_time_whatever_its_device_types():
    fleet = [roomy(), replace(roomy(), gpu_type="A40"), roomy("two"), roomy("three", is_exporting=True)]

    result = planned([export("x"), export("y"), export("z")], fleet)

    assert starts(result) == {"x": ("one", "export"), "y": ("two", "export")}
    assert "one at a time" in reason(result, "z")


def test_an_export_prefers_a_machine_to_a_cluster_then_its_model_and_then_an_idle_one():
    fleet = [roomy("cluster", is_cluster=True), roomy("bare", models=[]), roomy("training"), roomy("idle")]

    result = planned([export()] * 4, fleet, running(on="training"))

    assert [item.worker_id for item in result.decisions] == ["idle", "training", "bare", "cluster"]


def test_an_export_short_of_ram_holds_back_jobs_where_jobs_have_that_ram():
    queue = [job(seconds=1), job("b", priority=CHAT, preemptible=True), export()]

    result = planned(queue, [roomy(free=[1], free_ram_gib=5)], running())

    assert starts(result) == {}
    assert "10 GiB of RAM to come free" in reason(result, "x")
    assert "shard_gib" in reason(result, "x")
    assert list(starts(planned([export(), job(priority=HIGH), job("b")], [roomy(free_ram_gib=5)]))) == ["a"]


def test_an_export_short_of_ram_starts_on_the_idle_worker_with_the_most():
    fleet = [roomy("busy", free_ram_gib=9), roomy(free_ram_gib=5), roomy("two", free_ram_gib=8)]
    busy, unlucky = running(on="busy"), export(failed_on={"one", "two"})

    assert starts(planned([export()], fleet, busy)) == {"x": ("two", "export")}
    assert starts(planned([unlucky], fleet, busy)) == {}
    assert starts(planned([unlucky], fleet[1:])) == {"x": ("two", "export")}


@pytest.mark.parametrize(
    ("waiting", "words"),
    [
        (export(region="lima"), "No worker is online in lima"),
        (export(model=FOLDER), "the model folder ours"),
        (export(ram_gib=200), "200 GiB of RAM that the export takes"),
    ],
)
def test_an_export_that_no_worker_can_take_says_why_and_blocks_nobody(waiting, words):
    result = planned([waiting, job()], [roomy(free=[1]), roomy("drained", ram_gib=500, is_draining=True)], running())

    assert words in reason(result, "x")
    assert starts(result) == {"a": ("one", [1])}


def test_a_chat_gives_its_memory_up_to_an_export():
    result = planned([export(ram_gib=50)], [machine(free=[1], ram_gib=100, free_ram_gib=5)], victim(priority=CHAT))

    assert told(result) == ["v"]
