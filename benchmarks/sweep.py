"""What a sweep of eight costs, and how far it ends below the best of its trials when each is run in full.

    python -m benchmarks.sweep --csv intents.csv

It starts a `tuneyard up`, runs a job on the file, and sweeps from that job as the job's page does. Then it runs each
trial that was stopped as a job of its own, on the same rows. That takes about eleven times as long as the job.
Costs are the device time that the team is charged. Exits with 1 when a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.options import model_folder, positive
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
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--job", type=json.loads, metavar="JSON", help="the job's settings; default: its template's")
    parser.add_argument("--trials", type=positive, default=8)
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

        in_full = {}
        for trial in sweep["trials"]:
            full, seconds = api.call("GET", f"jobs/{trial['job']}"), None
            if is_stopped := trial["job"] != sweep["best_job"]:
                full, seconds = run_job(api, dataset, full["spec"])
            in_full[trial["job"]] = found = points(full)
            rounds = ", ".join(f"{100 * score['value']:.1f}" for score in trial["scores"])
            end = f"{found:.1f} points in full" if found is not None else "fails in full"
            line = f"Trial {trial['number']} {trial['settings']}: rounds {rounds}; {end}"
            line += f", in {seconds:.0f} s" if is_stopped else ", and is the sweep's choice"
            report.add("trials", line, number=trial["number"], points=found, seconds=seconds)

    chosen, best = in_full[sweep["best_job"]], max(found or 0 for found in in_full.values())
    print(f"\nOne of the verdict's {rows} rows is {100 / rows:.2g} points.")
    report.target("the sweep's cost, in jobs", sweep_seconds / job_seconds, "at most", MOST_JOBS)
    gap = None if chosen is None else best - chosen
    report.target("points below the best trial run in full", gap, "at most", MOST_POINTS, "")
    report.finish()


if __name__ == "__main__":
    main()
