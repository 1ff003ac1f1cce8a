"""Each part of the benchmark, held against its targets."""

import argparse
import math
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
import uvloop
from django.conf import settings
from django.db import connection

from benchmarks.load import pages, seed, server
from benchmarks.load.live import Crowd
from benchmarks.load.server import Web
from benchmarks.report import Report
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.history import listing
from tuneyard.jobs.models import Event, Job, Quota
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.submit.estimates import estimate_seconds
from tuneyard.spec.preflight import Preflight

FEW_JOBS, FEW_STEPS = 100, 1000
MOST_PAGE_MS, MOST_GROWTH = 100, 1.5
MOST_CHART_MS = MOST_DELAY_MS = 1000
OPENINGS = 5


def run(arguments: argparse.Namespace, folder: Path) -> None:
    report = Report(arguments.json, ("django", "uvicorn", "psycopg"), cores=psutil.cpu_count())
    began, estate = time.monotonic(), seed.Estate()
    short_job, _ = estate.charted_job(FEW_STEPS)
    estate.add_history(3, FEW_JOBS)
    seed.analyse(vacuum=True)
    few_checks = checks_milliseconds(estate, arguments.repeats)
    seed.copy_database("small")
    estate.add_history(FEW_JOBS + 2, arguments.jobs)
    long_job, spike_step = estate.charted_job(arguments.steps)
    seed.analyse(vacuum=True)
    jobs, steps = Job.objects.count(), Event.objects.filter(type="step").count()
    points, seconds = steps * len(seed.METRICS), time.monotonic() - began
    line = f"Stored {jobs:,} jobs and {points:,} metric points in {seconds:.0f} s\n"
    report.add("stored", line, jobs=jobs, points=points)

    with ExitStack() as stack:
        webs = [stack.enter_context(server.web(folder)) for _ in range(arguments.web_processes)]
        if "pages" in arguments.parts:
            with server.web(folder, "small") as small:
                time_pages(report, estate, [(small, short_job), (webs[0], long_job)], arguments.repeats)
            for name, many in checks_milliseconds(estate, arguments.repeats).items():
                line = f"{name}: median {many:.1f} ms. With {FEW_JOBS} jobs, {few_checks[name]:.1f} ms"
                report.add("checks", line, name=name, median=many, few_median=few_checks[name])
                report.target(f"{name}, against {FEW_JOBS} jobs", many / few_checks[name], "at most", MOST_GROWTH)
        if "chart" in arguments.parts:
            time_chart(report, estate, webs[0], long_job, spike_step)
        if "live" in arguments.parts:
            with server.running("scheduler", folder):
                time_streams(report, estate, webs, arguments)
    began = time.monotonic()
    deletion.delete_job(estate.actor, long_job.id)
    seconds = time.monotonic() - began
    report.add("deletion", f"Deleted the job of {long_job.step:,} steps in {seconds:.1f} s", seconds=seconds)
    report.finish()


def p95(values: list[float]) -> float | None:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1] if values else None


def time_pages(report: Report, estate: seed.Estate, sides: list[tuple[Web, Job]], repeats: int) -> None:
    """Each request shows as many rows in the small installation as in the large."""
    oldest = list(Job.objects.order_by("created_at")[:60])
    last_page = listing.page(Job.objects.filter(pk__in=[job.id for job in oldest]), size=1).older
    wanted = {
        "list": ("/jobs", "tutor-"),
        "list, among the oldest": (f"/jobs?before={last_page}", oldest[-2].name),
        "list, a rare status": ("/jobs?status=cancelled", "tutor-"),
        "list, a common word": ("/jobs?q=tutor", "tutor-"),
        "list, a rare word": (f"/jobs?q={seed.RARE_NAME}", f"{seed.RARE_NAME}-"),
        "job page": ("/jobs/{id}", "Succeeded"),
        "API list": ("/api/v1/jobs?limit=50", "tutor-"),
        "usage page": ("/usage", "tutor"),
        "storages page": ("/storages", "default"),
        "metrics": ("/metrics", 'outcome="succeeded"'),
    }
    for name, (path, shows) in wanted.items():
        requests = [pages.Request(web, path.format(id=job.id), shows) for web, job in sides]
        few, many = uvloop.run(pages.milliseconds_of(requests, estate.session, repeats))
        line = (
            f"{name}: median {median(many):.1f} ms. With {FEW_JOBS} jobs, {median(few):.1f} ms and p95 {p95(few):.1f}"
        )
        report.add("pages", line, name=name, median=median(many), few_median=median(few), few_p95=p95(few))
        report.target(f"{name}, p95", p95(many), "under", MOST_PAGE_MS, " ms")
        report.target(f"{name}, p95 against {FEW_JOBS} jobs", p95(many) / p95(few), "at most", MOST_GROWTH)


def checks_milliseconds(estate: seed.Estate, repeats: int) -> dict[str, float]:
    """What a submission asks of the history, with a quota, for a model that no earlier job has used."""
    job, preflight = estate.new_job(), Preflight(train_rows=100, tokens=10_000, steps=10)
    Quota.objects.update_or_create(team=job.team, defaults={"storage_gib": 10**6, "gpu_hours": 10**9})
    checks: dict[str, Callable[[], object]] = {
        "the storage quota's check": lambda: limits.require_storage_space(job.storage),
        "the hours' check": lambda: limits.require_hours(job.team_id),
        "a new job's estimate": lambda: estimate_seconds(job, preflight),
    }
    return {name: 1000 * median(timeit.repeat(check, number=1, repeat=repeats)) for name, check in checks.items()}


def time_chart(report: Report, estate: seed.Estate, web: Web, job: Job, spike_step: int) -> None:
    results = {
        "series, at each zoom": uvloop.run(pages.zooms(web, estate.session, job.id, job.step, spike_step)),
        "chart opened in Chromium": pages.openings(web, estate.session, job.id, OPENINGS),
    }
    for name, found in results.items():
        times = [round(milliseconds) for milliseconds, _ in found]
        report.add("chart", f"\n{name}: {times} ms", name=name, milliseconds=times)
        report.target(f"{name}, the slowest", max(times), "under", MOST_CHART_MS, " ms")
        report.target(f"{name}, without the spike", sum(not has_spike for _, has_spike in found), "at most", 0, "")


def time_streams(report: Report, estate: seed.Estate, webs: list[Web], arguments: argparse.Namespace) -> None:
    jobs = [estate.live_job(number) for number in range(arguments.workers)]
    seed.analyse()
    crowd, readings = Crowd(estate, jobs, [web.port for web in webs], arguments.seconds), []

    def read_clocks() -> None:
        web_seconds = sum(sum(web.process.cpu_times()[:2]) for web in webs)
        readings.append((time.monotonic(), web_seconds, time.process_time(), sum(psutil.cpu_times()[:3])))

    with _connections_counted() as counts:
        uvloop.run(crowd.run(arguments.pages, read_clocks, read_clocks))
    tally, (seconds, *used) = crowd.tally, (end - start for start, end in zip(*readings, strict=True))
    cores = dict(zip(("web", "generator", "machine"), (round(part / seconds, 2) for part in used), strict=True))
    memory = sum(web.process.memory_info().rss for web in webs) // 2**20
    middle = median(tally.delays or [math.inf])
    report.add(
        "live",
        f"\n{len(jobs)} workers and {arguments.pages} pages for {seconds:.0f} s: {dict(tally.requests)}\n"
        f"{len(tally.delays):,} events on pages, median delay {middle:.0f} ms. Cores: {cores}. Web: {memory} MiB",
        requests=tally.requests,
        events=len(tally.delays),
        median_ms=middle,
        cores=cores,
        web_mib=memory,
    )
    for failure in tally.failures[:5]:
        report.add("failures", failure, failure=failure)
    most_connections = len(webs) * settings.DATABASES["default"]["OPTIONS"]["pool"]["max_size"]
    report.target("failed requests", len(tally.failures), "at most", 0, "")
    report.target("events lost, doubled or out of order", tally.wrong_events, "at most", 0, "")
    report.target("worker to page, p95", p95(tally.delays), "under", MOST_DELAY_MS, " ms")
    report.target("the web's database connections, at most", max(counts), "at most", most_connections, "")


@contextmanager
def _connections_counted() -> Iterator[list[int]]:
    counts: list[int] = []
    is_over = threading.Event()

    def count() -> None:
        with connection.cursor() as cursor:
            while not is_over.wait(0.25):
                cursor.execute(
                    "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s", [server.WEB_APPLICATION_NAME]
                )
                counts.append(cursor.fetchone()[0])
        connection.close()

    thread = threading.Thread(target=count)
    thread.start()
    try:
        yield counts
    finally:
        is_over.set()
        thread.join()
