"""What a sweep of eight costs, and how far it ends below the best of its trials when each is run in full.

    python -m benchmarks.sweep --csv intents.csv --test test.csv

It starts a `tuneyard up`, runs a job on the file, and sweeps from that job as the job's page does. Then it runs each
trial that was stopped as a job of its own, on the same rows. That takes about eleven times as long as the job.
The verdict may have too few rows to tell one point, so `--test` compares the results on a file of their own.
Costs are the device time that the team is charged. Exits with 1 when a target is missed.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.options import model_folder
from benchmarks.platform.server import Api, running_platform
from benchmarks.report import Report
from benchmarks.runner import in_fresh_process
from tuneyard.training.check.device import describe_machine

MOST_JOBS = 3
MOST_POINTS = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--csv", type=Path, required=True, metavar="FILE", help="with a text and a label in each row")
    parser.add_argument("--test", type=Path, metavar="FILE", help="more such rows; those of other labels are left out")
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--job", type=json.loads, metavar="JSON", help="the job's settings; default: its template's")
    parser.add_argument("--trials", type=int, choices=range(2, 9), default=8)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they arrive")
    return parser.parse_args()


def charged_seconds(api: Api) -> float:
    return 3600 * api.call("GET", "usage")["gpu_hours"]["used"]


def run_job(api: Api, dataset: str, settings: dict[str, Any]) -> tuple[dict[str, Any], float]:
    before = charged_seconds(api)
    job = api.when_ended(f"jobs/{api.submit(dataset, settings)}")
    return job, charged_seconds(api) - before


def points(job: dict[str, Any]) -> float | None:
    """None for a job that failed, as one does that diverges."""
    task = (job["evaluation"] or {}).get("task")
    return task and 100 * task["tuned"]


def template_settings(api: Api) -> dict[str, Any]:
    """The benchmark's model is a folder, which has no template."""
    return next(item for item in api.call("GET", "models")["results"] if item["name"] == models.SMOLLM2)["defaults"][
        "sft"
    ]


def run_in_full(api: Api, dataset: str, trial: dict[str, Any], report: Report) -> dict[str, Any]:
    job, seconds = api.call("GET", f"jobs/{trial['job']}"), None
    if trial["status"] != "succeeded":
        job, seconds = run_job(api, dataset, job["spec"])
    rounds = ", ".join(f"{100 * score['value']:.1f}" for score in trial["scores"])
    verdict = "no verdict" if (found := points(job)) is None else f"{found:.1f} in its verdict"
    how = "as the sweep's choice" if seconds is None else f"run in full in {seconds:.0f} s"
    line = f"Trial {trial['number']} {trial['settings']}: {rounds} in its rounds; {verdict}, {how}"
    report.add("trials", line, number=trial["number"], points=found, seconds=seconds)
    return job


def with_labels_of(train: Path, test: Path, target: Path) -> Path:
    """The label is the last column."""
    with train.open(newline="") as known, test.open(newline="") as given, target.open("w", newline="") as kept:
        # The header's last cell is among them, which keeps the header.
        labels = {row[-1] for row in csv.reader(known) if row}
        csv.writer(kept).writerows(row for row in csv.reader(given) if row and row[-1] in labels)
    return target


def tested(api: Api, jobs: dict[int, dict[str, Any]], dataset: str) -> tuple[dict[int, float], int]:
    """Each job's points, and the number of rows."""
    asked = {"models": [job["id"] for job in jobs.values()], "dataset": dataset}
    evaluation = api.when_ended(f"evaluations/{api.call('POST', 'evaluations', json=asked)['id']}")
    if evaluation["status"] != "succeeded":
        sys.exit(f"The evaluation ended as {evaluation['status']}: {evaluation['error']}")
    scores = (100 * result["scores"][evaluation["metric"]] for result in evaluation["results"])
    return dict(zip(jobs, scores, strict=True)), evaluation["rows"]


def main() -> None:
    arguments = parse_arguments()
    machine = in_fresh_process(describe_machine, arguments.cpu or None)
    named = str(arguments.model or models.SMOLLM2)
    report = Report(arguments.json, device=machine["device"], model=named, rows=str(arguments.csv))
    with (
        tempfile.TemporaryDirectory() as folder,
        running_platform(Path(folder), arguments.model or models.smollm2_folder(), machine["cpu"]) as api,
    ):
        dataset = api.upload(arguments.csv)
        job, job_seconds = run_job(api, dataset, {"method": "sft"} | (arguments.job or template_settings(api)))
        if points(job) is None:
            sys.exit(f"The job has no task score. Is the file one of labels? {job['error'] or ''}")
        rows = job["evaluation"]["task"]["rows"]
        line = f"The job: {job['total_steps']} steps, {job_seconds:.0f} s, {points(job):.1f} points on {rows} rows"
        report.add("job", line, seconds=job_seconds, points=points(job), rows=rows, spec=job["spec"])

        started = api.call("POST", "sweeps", json={"job": job["id"], "trials": arguments.trials})
        sweep = api.when_ended(f"sweeps/{started['id']}")
        sweep_seconds = 3600 * sweep["gpu_hours"]
        report.add("sweep", f"The sweep: {sweep_seconds:.0f} s. {sweep['summary']}", **sweep)
        if not sweep["best_job"]:
            sys.exit("The sweep has no best job.")

        in_full = {trial["number"]: run_in_full(api, dataset, trial, report) for trial in sweep["trials"]}
        results = {number: full for number, full in in_full.items() if points(full) is not None}
        scores = {number: points(full) or 0 for number, full in results.items()}
        if arguments.test:
            test = api.upload(with_labels_of(arguments.csv, arguments.test, Path(folder, "test.csv")))
            scores, rows = tested(api, results, test)

    line = ", ".join(f"{number}: {score:.1f}" for number, score in scores.items())
    report.add("scores", f"\nIn full, on {rows} rows of {100 / rows:.2g} points each: {line}", rows=rows, points=scores)
    chosen = next(scores.get(trial["number"]) for trial in sweep["trials"] if trial["job"] == sweep["best_job"])
    report.target("the sweep's cost, in jobs", sweep_seconds / job_seconds, "at most", MOST_JOBS)
    gap = None if chosen is None else max(scores.values()) - chosen
    report.target("points below the best trial run in full", gap, "at most", MOST_POINTS, "")
    report.finish()


if __name__ == "__main__":
    main()
