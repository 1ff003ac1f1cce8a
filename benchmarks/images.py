"""Training on images against stock TRL, in turn and in fresh processes, on the same pictures, model, LoRA and batch.

    python -m benchmarks.images --repeats 1

Both sides freeze the tower and read a picture as one tile. Questions about one picture fall into different steps, as
they do once rows are shuffled. TRL's time leaves out the decoding of SFT's pictures. Exits with 1 on a missed target.
"""

import csv
import io
import random
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import models
from benchmarks.options import make_parser, positive
from benchmarks.report import Report
from benchmarks.runner import TrialError, in_fresh_process, run_trial
from benchmarks.trial import Trial
from benchmarks.workloads import STOCK_SETTINGS
from examples.gauges import gauge
from tuneyard.data.images.store import IMAGES_FILE
from tuneyard.data.reading.validate import validate
from tuneyard.data.tokens import write_token_file
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import Method
from tuneyard.training.check.device import describe_machine

IMAGE_SIZE = 512
QUESTIONS = (
    "What does the gauge show?",
    "How far is the needle from the top of the scale?",
    "What is half of the value on the gauge?",
    "What would the gauge show after a rise of ten?",
)
# In bf16, two ways to the same loss.
_SAME_LOSS = 0.03


class Workload(NamedTuple):
    method: Method
    questions: int
    steps: int
    batch_size: int
    least_speedup: float


WORKLOADS = {
    "one-question": Workload("sft", 1, 2, 8, 1.5),
    "four-questions": Workload("sft", 4, 4, 8, 4),
    "grpo": Workload("grpo", 1, 1, 1, 4),
}


def write_zip(path: Path, workload: Workload) -> None:
    """The first step has pictures of its own, since it only warms up."""
    size, rng, table = workload.batch_size, random.Random(0), io.StringIO()
    timed = range(size, size + workload.steps * size // workload.questions)
    values = [rng.randint(5, 85) for _ in range(timed.stop)]
    asked = [(picture, 0) for picture in range(size)]
    asked += [(picture, question) for question in range(workload.questions) for picture in timed]
    writer = csv.writer(table)
    writer.writerow(["image", "question", "answer"])
    for picture, question in asked:
        value = values[picture]
        writer.writerow([f"{picture}.png", QUESTIONS[question], (value, 100 - value, value // 2, value + 10)[question]])
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows.csv", table.getvalue())
        for picture, value in enumerate(values):
            with archive.open(f"{picture}.png", "w") as file:
                gauge(value, picture, IMAGE_SIZE).save(file, "PNG")


def plan_trials(workload: Workload, stock: list[str], model: Path, folder: Path, machine: dict) -> list[Trial]:
    training = {"max_steps": 1 + workload.steps, "batch_size": workload.batch_size, "shuffle": False}
    training |= {"image_size": IMAGE_SIZE, "precision": machine["precision"]}
    given = {"model": "benchmark", "datasets": ["rows"], "training": training, "evaluation": {"fraction": 0}}
    given |= {"grpo": {"group_size": 8, "max_completion_tokens": 16}} if workload.method == "grpo" else {}
    spec = JobSpec.model_validate(given).resolved(workload.method)
    folder.mkdir()
    source, rows, lines, tokens, images = (folder / name for name in ("zip", "rows", "lines", "tokens", IMAGES_FILE))
    write_zip(source, workload)
    with rows.open("wb") as row_file, lines.open("wb") as line_file:
        validate(source, ReadOptions(method=workload.method), rows=row_file, lines=line_file, images=images)
    write_token_file(rows, lines, tokens, model, workload.method, None, image_size=IMAGE_SIZE)
    shared = {"spec": spec, "model": model, "rows": rows, "tokens": tokens, "images": images, "cpu": machine["cpu"]}
    others = [Trial(side="stock_images", setting=setting, **shared) for setting in stock]
    return [Trial(side="ours", setting="automatic", **shared), *others]


def measure(report: Report, name: str, trials: list[Trial], repeats: int) -> None:
    seconds, first_loss = defaultdict(list), {}
    for repeat in range(repeats):
        for trial in reversed(trials) if repeat % 2 else trials:
            trainer = f"{trial.side.partition('_')[0]} {trial.setting}"
            facts = {"workload": name, "trainer": trainer, "repeat": repeat + 1}
            try:
                first, *timed = (outcome := run_trial(trial)).steps
            except TrialError as error:
                report.add("failures", f"{name:16} {trainer:18} FAILED with {error}", **facts, error=str(error))
                continue
            seconds[trainer].append(mean := sum(step.seconds for step in timed) / len(timed))
            first_loss[trainer] = first.loss
            line = f"{name:16} {trainer:18} {mean:7.2f} s a step {outcome.peak_bytes / 2**30:6.1f} GiB"
            report.add("runs", line, **facts, seconds_per_step=mean, **outcome.model_dump())
    ours = seconds.pop("ours automatic", None)
    best = min(seconds, key=lambda trainer: median(seconds[trainer]), default=None)
    speedup = median(seconds[best]) / median(ours) if ours and best else None
    report.target(f"{name}, speed against {best}", speedup, "at least", WORKLOADS[name].least_speedup)
    if WORKLOADS[name].method == "sft":
        gap = abs(first_loss["ours automatic"] / first_loss[best] - 1) if ours and best else None
        report.target(f"{name}, equal work (first loss)", gap, "at most", _SAME_LOSS, "%")


def main() -> None:
    parser = make_parser("images", __doc__, model=models.SMOLVLM, takes_rows=False)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--stock", nargs="+", choices=STOCK_SETTINGS, default=["micro-1", "micro-4"], help="the fastest counts"
    )
    parser.add_argument("--batch-size", type=positive, help="default: the workload's own")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    arguments = parser.parse_args()
    machine = in_fresh_process(describe_machine, arguments.cpu or None, None)
    model = arguments.model or models.hub_folder(models.SMOLVLM)
    named = str(arguments.model or models.SMOLVLM)
    report = Report(arguments.json, device=machine["device"], precision=machine["precision"], model=named)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            workload = WORKLOADS[name]._replace(batch_size=arguments.batch_size or WORKLOADS[name].batch_size)
            trials = plan_trials(workload, arguments.stock, model, Path(scratch, name), machine)
            measure(report, name, trials, arguments.repeats)
    report.finish()


if __name__ == "__main__":
    main()
