"""What the platform adds to a job: the wait before step 1, and the time of a step against the bare trainer's.

    python -m benchmarks.platform --gsm8k train.jsonl

Each repeat starts a new `tuneyard up`, so the wait includes checking and tokenising the data.
Exits with 1 when a target is missed.
"""

# This folder must have no __init__.py: `python benchmarks/validation.py` would import it as Python's own `platform`.

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import models, rows
from benchmarks.options import make_parser, positive
from benchmarks.platform.server import running_platform
from benchmarks.report import Report, spread
from benchmarks.runner import in_fresh_process, job_settings, make_spec, run_trial, write_data
from benchmarks.trial import TimedStep, Trial
from benchmarks.workloads import WORKLOADS
from tuneyard.training.check.device import describe_machine

MOST_OF_COLD_START = 0.2
MOST_SLOWDOWN = 0.02
MOST_DATA_WAIT = 0.01
DATASET_ROWS = 1000


def parse_arguments() -> argparse.Namespace:
    parser = make_parser("platform", __doc__)
    parser.add_argument("--steps", type=positive, default=6, help="timed steps, after one that is not")
    parser.add_argument("--batch-size", type=positive, default=2, help="a short step shows overhead best")
    parser.add_argument("--idle-seconds", type=positive, default=40, help="how long the worker is left to warm up")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    return parser.parse_args()


def step_seconds(steps: list[TimedStep]) -> float:
    """From one step's end to the next one's, which includes what happens between steps."""
    return median(later.ended_at - earlier.ended_at for earlier, later in pairwise(steps))


def through_platform(trial: Trial, settings: dict[str, Any], idle_seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, running_platform(Path(folder), trial.model, trial.cpu) as api:
        dataset = api.upload(trial.rows)
        time.sleep(idle_seconds)
        submitted_at = time.time()
        events = api.steps_when_done(api.submit(dataset, settings))
    steps = [TimedStep(ended_at=event["time"], **event["metrics"]) for event in events]
    return {
        "platform_start_seconds": steps[0].ended_at - steps[0].seconds - submitted_at,
        "platform_step_seconds": step_seconds(steps),
        "platform_tokens": sum(step.tokens for step in steps),
        "data_wait_share": sum(step.data_wait_share for step in steps) / len(steps),
    }


def bare_trainer(trial: Trial) -> dict[str, float]:
    steps = run_trial(trial).steps
    return {"bare_step_seconds": step_seconds(steps), "bare_tokens": sum(step.tokens for step in steps)}


def cold_script(trial: Trial) -> dict[str, float]:
    launched_at = time.time()
    outcome = run_trial(trial.model_copy(update={"side": "stock", "setting": "micro-1-text", "only_start": True}))
    return {"cold_trl_start_seconds": outcome.first_step_at - launched_at}


def describe(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in figures.items())


def main() -> None:
    arguments = parse_arguments()
    machine = in_fresh_process(describe_machine, arguments.cpu or None)
    model, steps = arguments.model or models.smollm2_folder(), arguments.steps + 1
    workload = replace(WORKLOADS["sft-gsm8k"], batch_size=arguments.batch_size)
    report = Report(
        arguments.json,
        device=machine["device"],
        model=str(arguments.model or models.SMOLLM2),
        rows=f"{DATASET_ROWS} {rows.describe_source(arguments.gsm8k)}",
        job=f"SFT, {steps} steps of {workload.batch_size} rows",
        repeats=arguments.repeats,
    )
    runs: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        spec, chats = make_spec(workload, steps), rows.solved_chats(rows.problems(arguments.gsm8k, DATASET_ROWS))
        source, tokens = write_data(Path(scratch, "rows"), chats, model, spec)
        trial = Trial(
            side="ours", setting="automatic", spec=spec, model=model, rows=source, tokens=tokens, cpu=machine["cpu"]
        )
        parts = [
            lambda: through_platform(trial, job_settings(workload, steps), arguments.idle_seconds),
            lambda: bare_trainer(trial),
            lambda: cold_script(trial),
        ]
        for repeat in range(arguments.repeats):
            # Every other repeat runs backwards, so that a machine that speeds up or slows down favours no side.
            for part in reversed(parts) if repeat % 2 else parts:
                figures = part()
                report.add("runs", f"repeat {repeat + 1}: {describe(figures)}", repeat=repeat + 1, **figures)
                for name, value in figures.items():
                    runs[name].append(value)

    middle = {name: median(values) for name, values in runs.items()}
    report.add("medians", f"\nMedians: {describe(middle)}\n", **middle)
    for ours, theirs in [("platform_start", "cold_trl_start"), ("platform_step", "bare_step")]:
        ratios = [one / other for one, other in zip(runs[f"{ours}_seconds"], runs[f"{theirs}_seconds"], strict=True)]
        report.add("ratios", f"{ours} against {theirs}: {spread(ratios)}", name=ours, ratios=ratios)
    start = middle["platform_start_seconds"] / middle["cold_trl_start_seconds"]
    slowdown = middle["platform_step_seconds"] / middle["bare_step_seconds"] - 1
    token_gap = abs(middle["platform_tokens"] / middle["bare_tokens"] - 1)
    report.target("submit to step 1, against a cold TRL script", start, "at most", MOST_OF_COLD_START)
    report.target("a step, slower than the bare trainer's by", slowdown, "at most", MOST_SLOWDOWN, "%")
    report.target("equal work: difference in tokens", token_gap, "at most", 0, "%")
    report.target("waiting for data", middle["data_wait_share"], "under", MOST_DATA_WAIT, "%")
    report.finish()


if __name__ == "__main__":
    main()
