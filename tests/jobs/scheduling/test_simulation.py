"""The plan, run pass after pass against a simulated fleet whose small jobs never stop coming."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from datetime import timedelta
from math import inf

import pytest

from tests.jobs.scheduling.fleets import (
    HIGH,
    HOUR,
    LOW,
    NORMAL,
    NOW,
    job,
    machine,
    planned,
    running,
)
from tuneyard.jobs.scheduling.entries import QueuedJob, Start, Usage
from tuneyard.jobs.scheduling.preemption import UNDISTURBED_SECONDS

TICK = 300
LONGEST = 2 * HOUR


@dataclass
class Task:
    job: QueuedJob
    left: float
    """The truth, of which `job.seconds` is an estimate."""
    members: dict = field(default_factory=dict)
    """While it runs: the devices of each."""


class Simulation:
    def __init__(self, seed, sizes, quotas=None, *, remembers_turns=True):
        self.random, self.quotas, self.remembers_turns = random.Random(seed), quotas or {}, remembers_turns
        self.sizes = {f"m{number}": size for number, size in enumerate(sizes)}
        self.tasks, self.started_at, self.hours = {}, {}, Counter()
        self.time = self.submitted = self.yields = 0

    def submit(self, team, gpus=1, **fields):
        self.submitted += 1
        seconds = self.random.uniform(TICK, LONGEST)
        estimate = self.random.choice([inf, seconds, seconds, seconds / 20])
        entry = job(f"job{self.submitted}", gpus, team=team, seconds=estimate, **fields)
        self.tasks[entry.id] = Task(entry, seconds)
        return entry.id

    def keep_queued(self, team, count, make):
        for _ in range(count - sum(not task.members and task.job.team == team for task in self.tasks.values())):
            make(team)

    def step(self):
        free = {name: set(range(size)) for name, size in self.sizes.items()}
        busy = {member: devices for task in self.tasks.values() for member, devices in task.members.items()}
        for member, devices in busy.items():
            free[member.worker_id] -= set(devices)
        fleet = [machine(name, sorted(free[name]), size, network="rack") for name, size in self.sizes.items()]
        queue = [task.job for task in self.tasks.values() if not task.members]
        teams = {task.job.team for task in self.tasks.values()}
        usage = {team: Usage(recent_hours=self.hours[team], most_gpus=self.quotas.get(team)) for team in teams}

        result = planned(queue, fleet, *busy, now=NOW + timedelta(seconds=self.time), **usage)

        assert sorted(item.work_id for item in result.decisions) == sorted(item.id for item in queue)
        for entry in queue:
            entry.reservation = result.reservations.get(entry.id) if self.remembers_turns else None
        for decision in result.decisions:
            if isinstance(decision, Start):
                self._start(decision, free)
        self._advance()
        for order in result.yields:
            self._preempt(order.running)

    def _start(self, start, free):
        task = self.tasks[start.work_id]
        entry = task.job
        fields = {name: getattr(entry, name) for name in ("team", "priority", "preemptible", "has_yielded")}
        places = dict([(start.worker_id, start.devices), *start.followers])
        assert len(places) == entry.machines
        for worker_id, devices in places.items():
            assert len(devices) == entry.gpus
            assert free[worker_id] >= set(devices)
            free[worker_id] -= set(devices)
            task.members[running(entry.id, entry.gpus, worker_id, **fields)] = devices
        self.started_at.setdefault(entry.id, self.time)
        held = sum(item.job.all_gpus for item in self.tasks.values() if item.members and item.job.team == entry.team)
        assert held <= self.quotas.get(entry.team, inf)

    def _preempt(self, victim):
        assert victim.preemptible
        assert not victim.is_leaving
        assert not victim.has_yielded or victim.seconds_run >= UNDISTURBED_SECONDS
        victim.is_leaving = True
        self.yields += 1

    def _advance(self):
        self.time += TICK
        for id, task in list(self.tasks.items()):
            if not task.members:
                continue
            self.hours[task.job.team] += task.job.all_gpus * TICK / HOUR
            task.left -= TICK
            for member in task.members:
                member.seconds_run += TICK
                member.seconds_left = task.left
            if task.left <= 0:
                del self.tasks[id]
            elif any(member.is_leaving for member in task.members):
                task.job, task.members = replace(task.job, has_yielded=True), {}


def wait_of_a_large_job(simulation, small_gpus=(1, 1, 2), machines=1):
    """Seconds until it starts, while every team, its own too, always has small jobs queued."""

    def small(team):
        low = {"priority": LOW, "preemptible": True} if team == "scavenger" else {}
        simulation.submit(team, simulation.random.choice(small_gpus), **low)

    large = submitted_at = None
    while large not in simulation.started_at and simulation.time < 24 * HOUR:
        for team in ("red", "blue", "green", "scavenger"):
            simulation.keep_queued(team, 4, small)
        if simulation.time == 3 * HOUR:
            large, submitted_at = simulation.submit("red", 8, machines=machines), simulation.time
        simulation.step()
    return simulation.started_at.get(large, inf) - submitted_at


@pytest.mark.parametrize("quotas", [{}, {"red": 8}])
@pytest.mark.parametrize("sizes", [[8], [8, 8, 4], [8, 2, 2, 1]])
def test_a_large_job_starts_within_a_few_job_lengths_however_small_ones_come_and_estimates_lie(sizes, quotas):
    waits = [wait_of_a_large_job(Simulation(seed, sizes, quotas)) for seed in range(8)]

    # One for its team's earlier jobs, one each for the machine to empty and for a backfilled job to overrun, and
    # one for another team that held the machine first.
    assert max(waits) <= 4 * LONGEST


@pytest.mark.parametrize(("sizes", "machines"), [([8, 8], 2), ([8, 8, 8, 4], 3), ([8] * 5, 2)])
@pytest.mark.parametrize("small_gpus", [(1, 1, 2), (1, 4, 8)])
def test_so_does_one_on_several_machines(sizes, machines, small_gpus):
    waits = [wait_of_a_large_job(Simulation(seed, sizes), small_gpus, machines) for seed in range(3)]

    # Its team's four earlier jobs may each take a whole machine.
    assert max(waits) <= 8 * LONGEST


@pytest.mark.parametrize("gpus", [6, 8])
@pytest.mark.parametrize("sizes", [[8, 8], [8, 8, 8]])
def test_jobs_on_several_machines_starve_neither_each_other_nor_a_small_one(sizes, gpus):
    simulation = Simulation(0, sizes)
    while simulation.time < 72 * HOUR:
        simulation.keep_queued("pairs", 3, lambda team: simulation.submit(team, gpus, machines=2))
        simulation.keep_queued("all", 3, lambda team: simulation.submit(team, gpus, machines=len(sizes)))
        simulation.keep_queued("small", 20, simulation.submit)
        simulation.step()

    assert min(simulation.hours.values()) > 0.5 * max(simulation.hours.values()), simulation.hours


def test_it_would_starve_if_turns_were_not_kept():
    waits = [wait_of_a_large_job(Simulation(seed, [8, 2, 2, 1], remembers_turns=False)) for seed in range(2)]

    assert inf in waits


def test_teams_get_equal_hours_whatever_the_size_and_number_of_their_jobs():
    simulation = Simulation(0, [8, 8, 8])
    while simulation.time < 48 * HOUR:
        simulation.keep_queued("whole", 4, lambda team: simulation.submit(team, 8))
        simulation.keep_queued("many", 40, simulation.submit)
        simulation.keep_queued("pairs", 6, lambda team: simulation.submit(team, 2))
        simulation.step()

    assert max(simulation.hours.values()) < 1.15 * min(simulation.hours.values())
    assert simulation.hours.total() > 0.8 * 24 * 48


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_sizes_priorities_and_quotas_drains_with_few_yields(seed):
    simulation, askers = Simulation(seed, [8, 4, 4, 1], {"red": 4, "blue": 8}), defaultdict(int)
    choose = simulation.random.choice
    while simulation.time < 8 * HOUR:
        team, priority = choose(["red", "blue", "green"]), choose([LOW, LOW, NORMAL, HIGH])
        gpus = min(choose([1, 1, 1, 2, 4, 8]), simulation.quotas.get(team, 8))
        machines = choose([1, 1, 2]) if gpus <= 2 else 1
        simulation.submit(team, gpus, machines=machines, priority=priority, preemptible=choose([True, True, False]))
        askers[priority] += 1
        simulation.step()
    while simulation.tasks and simulation.time < 100 * HOUR:
        simulation.step()

    assert not simulation.tasks
    assert 0 < simulation.yields <= 2 * (askers[NORMAL] + askers[HIGH])
