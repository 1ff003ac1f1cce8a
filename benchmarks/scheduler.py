"""One scheduling pass over a long queue and a large fleet, against real PostgreSQL and Redis.

    python -m benchmarks.scheduler                  # 2,500, 5,000 and 10,000 jobs, with a tenth as many workers
    python -m benchmarks.scheduler --jobs 40000

Exits with 1 when a target is missed. A pass is timed from its first query to its last message to a worker. Those timed
are the first after the whole queue has arrived, which have the most to write.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib import import_module
from statistics import median
from typing import Any

from benchmarks.services import database_and_broker
from tuneyard.platform.web.garbage import shorten_collections

MAX_SECONDS = 0.5
# Four times the size may cost this many times the time, which leaves room for noise. Its square would be 16.
MOST_GROWTH = 6.0

TEAMS, MODELS = 50, 40
POOLS = [("paris", "H100"), ("paris", "H100"), ("paris", "A100"), ("lima", "H100")]
JOB_GPUS = [1, 1, 1, 1, 1, 2, 2, 4, 4, 8]
PRIORITIES = [-1, -1, 0, 0, 0, 0, 0, 0, 0, 1]
# The share of the devices that are in use.
FLEETS = {"empty": 0.0, "busy": 0.9, "full": 1.0}


def populate(job_count: int, share_in_use: float) -> None:
    """Workers with 8 GPUs and a third of the models, four weeks of charges, and a fifth of the teams under quotas."""
    from django.db import connection

    from tuneyard.jobs import models
    from tuneyard.platform.models import Team, User

    choose, now = random.Random(0), datetime.now(UTC)
    user, bucket = User.objects.create(username="ada"), models.Bucket.objects.create(kind="folder", name="storage")
    regions = {name: models.Region.objects.create(name=name) for name in dict(POOLS)}
    teams = Team.objects.bulk_create(Team(name=f"team {number}") for number in range(TEAMS))
    storage = models.Storage.objects.create(team=teams[0], region=regions["paris"], name="default", bucket=bucket)
    versions = models.ModelVersion.objects.bulk_create(
        models.ModelVersion(source="hub", name=f"acme/model-{number}", revision=f"{number:040}", parameters=10**9)
        for number in range(MODELS)
    )
    models.Quota.objects.bulk_create(
        models.Quota(team=team, gpus=max(8, job_count // 100), gpu_hours=10**6) for team in teams[::5]
    )

    def job(pool: tuple[str, str], gpus: int, **fields: Any) -> models.Job:
        fields |= {"team": choose.choice(teams), "model": choose.choice(versions), "created_by": user}
        fields |= {"priority": choose.choice(PRIORITIES), "preemptible": choose.random() < 0.3}
        fields |= {"region_id": pool[0], "gpu_type_id": pool[1], "gpus": gpus, "storage": storage, "method": "sft"}
        lengths = [{"up_to": 64 * size, "rows": size} for size in range(20)]
        preflight = {"seconds": choose.choice([None, choose.uniform(600, 86400)]), "lengths": lengths}
        return models.Job(stored_spec={}, preflight=preflight, total_steps=1000, **fields)

    token = models.WorkerToken.objects.create(name="all", token_hash="none")
    jobs = [job(choose.choice(POOLS), choose.choice(JOB_GPUS), status="queued") for _ in range(job_count)]
    workers, attempts, later = [], [], now + timedelta(days=1)
    for number in range(job_count // 10):
        region, gpu_type = pool = POOLS[number % len(POOLS)]
        device = {"product": gpu_type, "gpu_type": gpu_type, "memory_gib": 80, "occupied": False, "per_node": None}
        worker = models.Worker(name=f"gpu-{number}", token=token, region_id=region, last_seen_at=later)
        worker.devices = [device | {"index": index} for index in range(8)]
        worker.model_keys = [version.ref.key for version in choose.sample(versions, MODELS // 3)]
        workers.append(worker)
        free = list(range(8))
        while free:
            gpus = choose.choice([size for size in JOB_GPUS if size <= len(free)])
            devices, free = free[:gpus], free[gpus:]
            if choose.random() < share_in_use:
                progress = {"step": choose.randrange(1000), "seconds_per_step": choose.uniform(1, 60)}
                jobs.append(job(pool, gpus, status="running", **progress))
                began = now - timedelta(hours=choose.uniform(0, 30))
                times = {"accepted_at": began, "started_at": began, "lease_expires_at": later}
                attempts.append(models.Attempt(job=jobs[-1], worker=worker, kind="train", devices=devices, **times))
    charges = [
        models.Charge(attempt_id=f"past_{number}", team=choose.choice(teams), gpu_type_id="H100", gpu_hours=4)
        for number in range(5 * job_count)
    ]
    for charge in charges:
        charge.day = now.date() - timedelta(days=choose.randrange(28))
    for rows in (workers, jobs, attempts, charges):
        if rows:
            type(rows[0]).objects.bulk_create(rows, batch_size=1000)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")


def clear() -> None:
    from django.db import connection

    with connection.cursor() as cursor:
        tables = "platform_team, platform_user, jobs_bucket, jobs_modelversion, jobs_workertoken, jobs_queue"
        cursor.execute(f"TRUNCATE {tables} CASCADE")


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def measure(job_count: int, fleet: str, repeats: int) -> list[float]:
    from tuneyard.jobs.models import Attempt
    from tuneyard.jobs.scheduling import snapshot
    from tuneyard.jobs.scheduling.passes import schedule
    from tuneyard.jobs.scheduling.plan import plan

    clear()
    populate(job_count, FLEETS[fleet])
    now, before = datetime.now(UTC), Attempt.objects.count()
    seen = snapshot.read({}, now)
    if len(seen.queue) != job_count or len(seen.fleet) != job_count // 10:
        sys.exit(f"The pass saw {len(seen.queue)} jobs and {len(seen.fleet)} machines.")
    planning = [seconds_of(lambda: plan(seen.queue, seen.fleet, seen.usage, now)) for _ in range(repeats)]
    passes = [seconds_of(lambda: schedule(datetime.now(UTC))) for _ in range(repeats)]
    started, yielded = Attempt.objects.count() - before, Attempt.objects.filter(order="yield").count()
    times = f"{median(planning):7.3f} {median(passes):7.3f} {max(passes):10.3f}"
    print(f"{fleet:6} {job_count:6} {job_count // 10:8} {times} {started:8} {yielded:8}", flush=True)
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--jobs", type=int, default=10_000, help="the largest size; the others are a half and a quarter"
    )
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    missed = []
    with database_and_broker():
        # As the scheduler's process starts.
        import_module("tuneyard.jobs.scheduling.loop")
        shorten_collections()
        print("fleet    jobs  workers  plan s  pass s  slowest s  started  yielded")
        for fleet in arguments.fleets:
            small, _, large = (measure(arguments.jobs // part, fleet, arguments.repeats) for part in (4, 2, 1))
            growth = max(large) / max(small)
            print(f"{fleet:6} four times the size took {growth:.1f} times the time")
            if max(large) >= MAX_SECONDS * max(1, arguments.jobs / 10_000) or growth > MOST_GROWTH:
                missed.append(fleet)
    sys.exit(f"A target was missed for: {', '.join(missed)}." if missed else None)


if __name__ == "__main__":
    main()
