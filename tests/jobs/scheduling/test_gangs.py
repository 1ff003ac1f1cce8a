"""Jobs on several machines: all members or none."""

import pytest

from tests.jobs.scheduling.fleets import (
    CHAT,
    FOLDER,
    HIGH,
    HOUR,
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
from tuneyard.jobs.scheduling.entries import Reservation, Start, Usage


def rack(*names, network="rack", **fields):
    return [machine(name, network=network, **fields) for name in names]


def members(result, work_id="a"):
    [start] = [item for item in result.decisions if isinstance(item, Start) and item.work_id == work_id]
    return dict(
        [(start.worker_id, start.devices or start.kind), *((id, own or start.kind) for id, own in start.followers)]
    )


def test_all_members_are_on_one_network():
    fleet = [machine("alone"), *rack("x", network="other"), *rack("one", "two")]

    assert members(planned([job(gpus=2, machines=2)], fleet)) == {"one": [0, 1], "two": [0, 1]}


@pytest.mark.parametrize(
    ("fleet", "words"),
    [
        ([machine("one"), machine("two")], "no such worker names one. Have the operator start them with --network"),
        ([*rack("one"), *rack("two", network="other")], "the most online is 1"),
        ([*rack("one"), *rack("two", is_draining=True)], "the most online is 1"),
        ([machine(is_cluster=True, cluster_nodes=4, cluster_gpus=3)], "the most online is 1"),
    ],
)
def test_it_says_what_the_fleet_lacks_and_holds_nothing(fleet, words):
    result = planned([job(gpus=2, machines=2), job("small")], fleet)

    assert words in reason(result)
    assert list(starts(result)) == ["small"]


def test_two_of_them_never_take_a_part_each():
    queue = [job(id, gpus=2, machines=2, team=id) for id in "ab"]

    result = planned(queue, rack("one", "two", "three"))

    assert list(starts(result)) == ["a"]
    assert result.reservations["b"].members == ("one", "three")


def test_its_machines_are_kept_from_all_but_work_that_ends_in_time():
    fleet, busy = [*rack("one"), *rack("two", free=())], running(gpus=2, on="two", seconds_left=HOUR)
    queue = [job(gpus=2, machines=2), job("long", seconds=2 * HOUR), job("short", seconds=60)]

    assert starts(planned(queue, fleet, busy)) == {"short": ("one", [0])}


def test_it_keeps_the_machines_that_it_held():
    fleet = [*rack("one", "two", free=()), *rack("three", free=(0,))]
    busy = [running(id, gpus, on=id) for id, gpus in (("one", 2), ("two", 2), ("three", 1))]
    waiting = job(gpus=2, machines=2, reservation=Reservation(NOW, members=("one", "two")))

    assert starts(planned([waiting, job("small")], fleet, *busy)) == {"small": ("three", [0])}


@pytest.mark.parametrize(("second", "yielding"), [(victim, ["chat", "v"]), (running, [])])
def test_work_yields_only_if_that_frees_every_member(second, yielding):
    busy = [victim("chat", 2, CHAT, on="one"), second("v", 2, on="two")]

    assert told(planned([job(gpus=2, machines=2, priority=HIGH)], rack("one", "two", free=()), *busy)) == yielding


def test_the_model_goes_to_all_that_lack_it_with_no_gpu_held():
    fleet = [*rack("one", "two", models=()), *rack("three")]

    assert members(planned([job(machines=3)], fleet)) == {"one": "fetch", "two": "fetch"}
    assert not starts(planned([job(machines=3, downloading_to="two")], fleet))
    assert not starts(planned([job(machines=3, model=FOLDER)], fleet))


def test_a_machine_that_failed_it_comes_last():
    assert set(members(planned([job(machines=2, failed_on={"one"})], rack("one", "two", "three")))) == {"two", "three"}


def test_a_quota_counts_every_member():
    queue, fleet = [job(gpus=2, machines=2), job("next")], rack("one", "two", "three")

    assert "this takes 4" in reason(planned(queue, fleet, red=Usage(most_gpus=3)))
    assert list(starts(planned(queue, fleet, red=Usage(most_gpus=4)))) == ["a"]


def test_a_cluster_is_asked_for_all_of_them_at_once():
    cluster = machine("slurm", free=range(6), is_cluster=True, cluster_nodes=3, cluster_gpus=6)

    result = planned([job(gpus=2, machines=2), job("b", gpus=2, machines=2)], [cluster])

    assert members(result) == {"slurm": [0, 1, 2, 3]}
    assert list(starts(result)) == ["a"]
