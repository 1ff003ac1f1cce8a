"""How far a job with default settings ends below the best of a sweep around it, on four tasks.

    python -m benchmarks.defaults --data FOLDER [--tasks intents json]

FOLDER has SVAMP's svamp_dev.csv, and Banking77's two files in tasks/. For each task it runs a job with no settings,
sweeps over its learning rate, epochs and batch, and scores both results on rows that neither has seen. A task takes
about five times as long as its job. Exits with 1 when a target is missed.
"""

import argparse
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
from benchmarks.sweep import run_job, tested
from benchmarks.tasks import TASKS, Pair
from tuneyard.training.check.device import describe_machine

MOST_POINTS = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.defaults", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they arrive")
    return parser.parse_args()


def upload(api: Api, file: Path, pairs: list[Pair]) -> str:
    file.write_text("".join(json.dumps({"prompt": prompt, "completion": reply}) + "\n" for prompt, reply in pairs))
    return api.upload(file)


def search_around(training: dict[str, Any]) -> dict[str, Any]:
    rate, epochs, batch = (training[name] for name in ("learning_rate", "epochs", "batch_size"))
    return {
        "training.learning_rate": {"min": rate / 4, "max": rate * 4, "log": True},
        "training.epochs": [epochs / 2, epochs, epochs * 2],
        "training.batch_size": [max(1, batch // 2), batch, batch * 2],
    }


def measure(api: Api, name: str, train: str, test: str, report: Report) -> None:
    job, _ = run_job(api, train, {"method": "sft"})
    if job["status"] != "succeeded":
        sys.exit(f"The job ended as {job['status']}: {job['error']}")
    search = search_around(job["spec"]["training"])
    started = api.call("POST", "sweeps", json={"job": job["id"], "search": search})
    sweep = api.when_ended(f"sweeps/{started['id']}")
    if not sweep["best_job"]:
        sys.exit(f"The sweep has no best job. {sweep['summary']}")
    own, best = sweep["trials"][0], next(trial for trial in sweep["trials"] if trial["job"] == sweep["best_job"])
    scores, rows = tested(api, {0: job, 1: {"id": sweep["best_job"]}}, test)
    line = f"{name}, on {rows} rows: {scores[0]:.1f} with {own['settings']}, {scores[1]:.1f} with {best['settings']}"
    report.add("tasks", line, task=name, rows=rows, default=scores[0], swept=scores[1], sweep=sweep)
    report.target(f"{name}: points below the sweep's best", scores[1] - scores[0], "at most", MOST_POINTS, "")


def main() -> None:
    arguments = parse_arguments()
    tasks = {name: TASKS[name](arguments.data) for name in arguments.tasks}
    machine = in_fresh_process(describe_machine, arguments.cpu or None)
    report = Report(arguments.json, device=machine["device"], model=str(arguments.model or models.SMOLLM2))
    with (
        tempfile.TemporaryDirectory() as folder,
        running_platform(Path(folder), arguments.model or models.smollm2_folder(), machine["cpu"]) as api,
    ):
        for name, (train, test) in tasks.items():
            files = Path(folder, f"{name}.jsonl"), Path(folder, f"{name}-test.jsonl")
            measure(api, name, upload(api, files[0], train), upload(api, files[1], test), report)
    report.finish()


if __name__ == "__main__":
    main()
