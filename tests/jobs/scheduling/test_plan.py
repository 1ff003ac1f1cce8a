from copy import deepcopy
from datetime import timedelta

import pytest

from tests.jobs.scheduling.fleets import (
    FOLDER,
    HIGH,
    HOUR,
    HUB,
    LOW,
    NOW,
    job,
    machine,
    planned,
    reason,
    running,
    starts,
    told,
    victim,
)
from tuneyard.jobs.scheduling.entries import Reservation, Usage


def test_jobs_get_their_own_devices_in_order_until_none_is_left():
    result = planned([job("a"), job("b"), job("c")], [machine()])

    assert starts(result) == {"a": ("one", [0]), "b": ("one", [1])}
    assert reason(result, "c") == "Waiting for 1 × H100 in paris to come free."


def test_planning_leaves_its_input_as_it_was():
    queue = [job(gpus=2, priority=HIGH), job("b"), job("c", model=FOLDER)]
    fleet, busy = [machine(free=[1]), machine("two", models=[FOLDER])], victim()
    before = repr(deepcopy((queue, fleet, busy)))

    assert planned(queue, fleet, busy) == planned(queue, fleet, busy)
    assert repr((queue, fleet, busy)) == before


def test_the_order_is_priority_then_recent_hours_then_age():
    queue = [
        job("low", priority=LOW, team="light"),
        job("heavy"),
        job("light", team="light"),
        job("lighter", team="new"),
        job("younger", team="newer"),
        job("high", priority=HIGH),
    ]

    result = planned(queue, [machine(free=range(6), count=6)], red=Usage(recent_hours=50), light=Usage(recent_hours=5))

    assert list(starts(result)) == ["high", "lighter", "younger", "light", "heavy", "low"]


def test_teams_with_equal_claims_split_an_idle_fleet_whoever_came_first():
    queue = [job(f"{team}{number}", team=team) for team in ("red", "blue") for number in range(4)]

    result = planned(queue, [machine(free=range(4), count=4)])

    assert list(starts(result)) == ["red0", "blue0", "red1", "blue1"]
    assert result.places == {"red2": 1, "blue2": 2, "red3": 3, "blue3": 4}


def test_gpus_that_a_team_was_given_a_moment_ago_count_against_it():
    result = planned([job("a"), job("b", team="blue")], [machine(free=[1])], running(team="red"))

    assert list(starts(result)) == ["b"]


def test_each_region_and_type_has_places_of_its_own():
    queue = [job("a"), job("b", gpu_type="A40"), job("c", priority=HIGH)]

    assert planned(queue, []).places == {"c": 1, "a": 2, "b": 1}


@pytest.mark.parametrize(
    ("waiting", "words"),
    [
        (job(gpu_type="B200"), "No B200 worker is online in paris."),
        (job(region="lima"), "No H100 worker is online in lima."),
        (job(gpus=8), "the largest has 4"),
        (job(gpus=4), "are being drained"),
        (job(model=FOLDER), "the model folder ours"),
        (job(gpus=2, not_before=NOW + timedelta(seconds=1)), "a moment"),
    ],
)
def test_a_job_that_no_free_device_would_help_says_why_and_blocks_nobody(waiting, words):
    result = planned([waiting, job("b")], [machine(), machine("drained", range(4), 4, is_draining=True)])

    assert words in reason(result)
    assert starts(result) == {"b": ("one", [0])}


def test_a_retry_starts_after_its_pause():
    assert starts(planned([job(not_before=NOW)], [machine()], now=NOW + timedelta(seconds=1))) == {"a": ("one", [0])}


def test_the_tightest_fit_keeps_a_whole_machine_free():
    result = planned([job(), job("b", gpus=2)], [machine("whole"), machine("half", free=[1])])

    assert starts(result) == {"a": ("half", [1]), "b": ("whole", [0, 1])}


def test_of_equal_fits_a_job_returns_to_the_worker_that_has_its_checkpoint():
    assert starts(planned([job(last_ran_on="two")], [machine(), machine("two")])) == {"a": ("two", [0])}


def test_a_worker_on_which_the_job_failed_comes_last():
    unlucky = job(failed_on={"one"})

    assert starts(planned([unlucky], [machine(free=[1]), machine("two")])) == {"a": ("two", [0])}
    assert starts(planned([unlucky], [machine()])) == {"a": ("one", [0])}
    assert starts(planned([unlucky], [machine(models=[]), machine("two", free=[])], running(gpus=2, on="two"))) == {}


def test_weights_are_downloaded_once_and_without_a_device():
    result = planned([job(), job("b"), job("c", model=FOLDER)], [machine(models=[FOLDER])])

    assert starts(result) == {"a": ("one", "fetch"), "c": ("one", [0])}
    assert reason(result, "b").startswith("Downloading acme/model")


def test_as_many_idle_machines_download_a_model_as_its_jobs_will_fill():
    fleet = [machine("busy", free=[]), *(machine(name, models=[]) for name in ("one", "two", "three"))]

    result = planned([job("a", downloading_to="one"), job("b"), job("c"), job("d")], fleet)

    assert starts(result) == {"c": ("two", "fetch")}
    assert (reason(result, "a"), result.places["a"]) == ("", 1)


def test_a_busy_machine_downloads_one_model_at_a_time_that_no_machine_has():
    other = HUB.model_copy(update={"name": "acme/other"})

    result = planned([job(), job("b", model=other)], [machine(free=[], models=[])], running(gpus=2))
    assert starts(result) == {"a": ("one", "fetch")}


def test_a_free_local_device_comes_before_a_cluster_even_if_the_model_must_be_fetched():
    cluster = machine("cluster", free=[0], count=1, is_cluster=True)

    assert starts(planned([job(), job("b")], [cluster, machine(free=[1])])) == {
        "a": ("one", [1]),
        "b": ("cluster", [0]),
    }
    assert starts(planned([job()], [cluster, machine(models=[])])) == {"a": ("one", "fetch")}


def test_a_cluster_gives_one_attempt_no_more_than_a_node_has_and_takes_no_host():
    queue = [job("host", is_service=True), job("large", gpus=8), job("a", gpus=4), job("b", gpus=4)]

    result = planned(queue, [machine("cluster", free=range(16), count=4, is_cluster=True)])

    assert starts(result) == {"a": ("cluster", [0, 1, 2, 3]), "b": ("cluster", [4, 5, 6, 7])}
    assert "takes no interactive work" in reason(result, "host")
    assert "the largest has 4" in reason(result, "large")


def test_a_team_gets_no_more_gpus_than_its_quota_and_others_get_the_rest():
    queue = [job("a"), job("b"), job("c", team="blue")]

    result = planned(queue, [machine(free=[1, 2, 3], count=4)], running(team="red"), red=Usage(most_gpus=2))

    assert set(starts(result)) == {"a", "c"}
    assert "quota of GPUs at once is 2" in reason(result, "b")


def test_a_teams_small_jobs_do_not_keep_its_quota_from_its_large_one():
    fleet = [machine(free=[1, 2, 3], count=4)]

    assert starts(planned([job(gpus=2), job("b")], fleet, running(team="red"), red=Usage(most_gpus=2))) == {}


def test_a_quota_that_is_kept_for_a_large_job_is_lent_only_to_what_ends_in_time():
    queue, fleet = [job(gpus=2), job("unknown"), job("short", seconds=60)], [machine(free=[1]), machine("two", [0], 1)]
    busy, quota = running(seconds_left=HOUR), Usage(most_gpus=2)

    assert list(starts(planned([queue[0], queue[2]], fleet, busy, red=quota))) == ["short"]
    assert starts(planned(queue[:2], fleet, busy, red=quota)) == {}


def test_a_job_over_a_lowered_quota_says_so_and_blocks_nobody():
    result = planned([job(gpus=2), job("b")], [machine()], red=Usage(most_gpus=1))

    assert "is now 1, and this takes 2" in reason(result)
    assert list(starts(result)) == ["b"]


def test_a_team_out_of_hours_saves_and_waits():
    busy = running("r", team="red"), running("told", team="red", is_leaving=True), running("other")

    result = planned([job()], [machine(free=[3], count=4)], *busy, red=Usage(out_of_hours="None left."))

    assert (told(result), starts(result), reason(result)) == (["r"], {}, "None left.")


def test_a_job_that_waits_beside_an_idle_worker_is_told_which_folder_that_lacks():
    busy, work = machine("one", free=(), models=[FOLDER]), running(gpus=2)

    assert "lack the model folder ours" in reason(planned([job(model=FOLDER)], [busy, machine("idle")], work))
    assert "folder" not in reason(planned([job(model=FOLDER)], [busy], work))


def test_a_warm_host_comes_first_within_its_priority():
    queue = [job("old", team="blue"), job("reserved", reservation=Reservation(NOW)), job("warm", is_warm=True)]

    assert list(starts(planned(queue, [machine(free=[0])], red=Usage(recent_hours=9)))) == ["warm"]
    assert list(starts(planned([*queue, job("high", priority=HIGH)], [machine(free=[0])]))) == ["high"]


@pytest.mark.parametrize("delay", [{"not_before": NOW + timedelta(seconds=5)}, {"downloading_to": "one"}, {}])
def test_a_device_is_kept_for_a_warm_host_that_pauses_or_downloads(delay):
    models = [FOLDER, HUB] if "not_before" in delay else [FOLDER]
    queue = [job("a", model=FOLDER), job("b", model=FOLDER), job("warm", is_warm=True, **delay)]

    assert starts(planned(queue, [machine(models=models)])).keys() - {"warm"} == {"a"}
