from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tuneyard.jobs.scheduling.plan import Machine, QueuedExport, QueuedJob, Start, Wait, plan
from tuneyard.spec.worker import ModelRef

NOW = datetime(2026, 1, 1, tzinfo=UTC)
HUB = ModelRef(source="hub", name="acme/model", revision="abc")
FOLDER = ModelRef(source="folder", name="ours", revision="def")


def job(id="a", gpus=1, model=HUB, region="paris", gpu_type="H100", **fields):
    return QueuedJob(id, region, gpu_type, gpus, model, **fields)


def machine(name="one", free=(0, 1), count=2, models=(HUB,), **fields):
    return Machine(name, name, "paris", "H100", count, list(free), {model.key for model in models}, **fields)


def export(id="x", ram_gib=10, model=HUB, region="paris", **fields):
    return QueuedExport(id, region, ram_gib, model, **fields)


def roomy(name="one", **fields):
    return machine(name, **{"ram_gib": 100, "free_ram_gib": 50} | fields)


def placed(decisions):
    return [(item.worker_id, item.kind, item.devices) if isinstance(item, Start) else None for item in decisions]


def test_jobs_get_their_own_devices_in_order_until_none_is_left():
    decisions = plan([job("a"), job("b"), job("c")], [machine()], NOW)

    assert placed(decisions) == [("one", "train", [0]), ("one", "train", [1]), None]
    assert decisions[2].reason == "Waiting for 1 × H100 in paris to come free."


def test_planning_leaves_its_input_as_it_was():
    fleet = [machine(), machine("two", models=[])]

    assert plan([job(gpus=2), job("b")], fleet, NOW) == plan([job(gpus=2), job("b")], fleet, NOW)


def test_a_job_waits_for_its_own_type_and_region():
    decisions = plan([job(gpu_type="B200"), job(region="lima")], [machine()], NOW)

    assert [decision.reason.partition(".")[0] for decision in decisions] == [
        "No B200 worker is online in paris",
        "No H100 worker is online in lima",
    ]


def test_a_job_too_large_for_any_machine_says_so_and_blocks_nobody():
    decisions = plan([job(gpus=8), job("b")], [machine()], NOW)

    assert "the largest has 2" in decisions[0].reason
    assert placed(decisions)[1] == ("one", "train", [0])


def test_the_tightest_fit_keeps_a_whole_machine_free():
    decisions = plan([job(), job("b", gpus=2)], [machine("whole"), machine("half", free=[1])], NOW)

    assert placed(decisions) == [("half", "train", [1]), ("whole", "train", [0, 1])]


def test_small_jobs_do_not_keep_taking_what_a_large_one_waits_for():
    assert placed(plan([job(gpus=2), job("b")], [machine(free=[1])], NOW)) == [None, None]


def test_weights_are_downloaded_once_and_without_a_device():
    decisions = plan([job(), job("b"), job("c", model=FOLDER)], [machine(models=[FOLDER])], NOW)

    assert placed(decisions) == [("one", "fetch", []), None, ("one", "train", [0])]
    assert decisions[1].reason.startswith("Downloading acme/model")


def test_an_idle_machine_fetches_the_model_that_only_a_busy_one_has():
    fleet = [machine("busy", free=[]), machine("idle", models=[])]

    assert placed(plan([job()], fleet, NOW)) == [("idle", "fetch", [])]


def test_a_folder_model_waits_for_a_worker_that_has_it():
    [decision] = plan([job(model=FOLDER)], [machine()], NOW)

    assert isinstance(decision, Wait)
    assert "the model folder ours" in decision.reason


def test_a_retry_waits_out_its_pause():
    waiting = job(not_before=NOW + timedelta(seconds=1))

    assert placed(plan([waiting], [machine()], NOW)) == [None]
    assert placed(plan([waiting], [machine()], NOW + timedelta(seconds=2))) == [("one", "train", [0])]


def test_a_worker_on_which_the_job_failed_comes_last():
    unlucky = job(failed_on=frozenset({"one"}))

    assert placed(plan([unlucky], [machine(free=[1]), machine("two")], NOW)) == [("two", "train", [0])]
    assert placed(plan([unlucky], [machine()], NOW)) == [("one", "train", [0])]
    assert placed(plan([unlucky], [machine(models=[]), machine("two", free=[])], NOW)) == [None]


def test_an_export_takes_no_device_and_does_not_wait_for_the_jobs_before_it():
    decisions = plan([job(gpus=2), job("b"), export()], [roomy(models=[])], NOW)
    busy = plan([job(gpus=2), job("b"), export()], [roomy(free=[], is_training=True)], NOW)

    assert placed(decisions)[2] == placed(busy)[2] == ("one", "export", [])


def test_a_worker_runs_one_export_at_a_time_whatever_its_device_types():
    other_half = replace(roomy(), gpu_type="A40")
    fleet = [roomy(), other_half, roomy("two"), roomy("three", is_exporting=True)]

    decisions = plan([export("x"), export("y"), export("z")], fleet, NOW)

    assert placed(decisions) == [("one", "export", []), ("two", "export", []), None]
    assert "one at a time" in decisions[2].reason


def test_an_export_prefers_a_worker_that_has_its_model_and_then_an_idle_one():
    fleet = [roomy("bare", models=[]), roomy("training", is_training=True), roomy("idle")]

    assert [item.worker_id for item in plan([export()] * 3, fleet, NOW)] == ["idle", "training", "bare"]


def test_an_export_short_of_ram_holds_back_later_jobs_where_jobs_have_that_ram():
    decisions = plan([export(), job()], [roomy(free=[1], free_ram_gib=5, is_training=True)], NOW)

    assert placed(decisions) == [None, None]
    assert "10 GiB of RAM to come free" in decisions[0].reason
    assert "shard_gib" in decisions[0].reason
    assert placed(plan([job(), export(), job("b")], [roomy(free_ram_gib=5)], NOW))[1:] == [None, None]


def test_an_export_short_of_ram_starts_on_the_idle_worker_with_the_most():
    fleet = [roomy("busy", free_ram_gib=9, is_training=True), roomy(free_ram_gib=5), roomy("two", free_ram_gib=8)]

    assert placed(plan([export()], fleet, NOW)) == [("two", "export", [])]
    assert placed(plan([export(failed_on={"one", "two"})], fleet, NOW)) == [None]
    assert placed(plan([export(failed_on={"one", "two"})], fleet[1:], NOW)) == [("two", "export", [])]


@pytest.mark.parametrize(
    ("waiting", "words"),
    [
        (export(region="lima"), "No worker is online in lima"),
        (export(model=FOLDER), "the model folder ours"),
        (export(ram_gib=200), "200 GiB of RAM that the export takes"),
    ],
)
def test_an_export_that_no_worker_can_take_says_why_and_blocks_nobody(waiting, words):
    decisions = plan([waiting, job()], [roomy(is_training=True)], NOW)

    assert words in decisions[0].reason
    assert placed(decisions)[1] == ("one", "train", [0])
