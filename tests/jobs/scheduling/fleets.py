"""Short ways to write what goes into a plan."""

from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime

from tuneyard.jobs.scheduling.entries import Machine, QueuedExport, QueuedJob, Running, Start, Usage
from tuneyard.jobs.scheduling.plan import plan
from tuneyard.spec.worker import ModelRef

NOW = datetime(2026, 1, 1, tzinfo=UTC)
HOUR = 3600
CHAT, LOW, NORMAL, HIGH = -2, -1, 0, 1
HUB = ModelRef(source="hub", name="acme/model", revision="abc")
FOLDER = ModelRef(source="folder", name="ours", revision="def")


def job(id="a", gpus=1, model=HUB, region="paris", gpu_type="H100", team="red", **fields):
    return QueuedJob(id, team, region, gpu_type, gpus, model, **fields)


def machine(name="one", free=(0, 1), count=2, models=(HUB,), **fields):
    return Machine(name, name, "paris", "H100", count, list(free), {model.key for model in models}, **fields)


def running(id="r", gpus=1, on="one", team="grey", **fields):
    return Running(id, team, on, "H100", gpus, **fields)


def victim(id="v", gpus=1, priority=LOW, **fields):
    return running(id, gpus, priority=priority, preemptible=True, **fields)


def export(id="x", ram_gib=10, model=HUB, region="paris", **fields):
    return QueuedExport(id, region, ram_gib, model, **fields)


def planned(queue, fleet, *busy, now=NOW, **teams):
    usage = defaultdict(Usage, {team: replace(item, running=[]) for team, item in teams.items()})
    for item in busy:
        usage[item.team].running.append(item)
    return plan(queue, fleet, dict(usage), now)


def starts(result):
    """By work id: the worker, and its devices or else the attempt's kind."""
    started = [item for item in result.decisions if isinstance(item, Start)]
    return {item.work_id: (item.worker_id, item.devices or item.kind) for item in started}


def reason(result, work_id="a"):
    [found] = [item.reason for item in result.decisions if item.work_id == work_id]
    return found


def told(result):
    return sorted(item.running.attempt_id for item in result.yields)
