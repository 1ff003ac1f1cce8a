"""Our trainer against stock TRL, in turn and in fresh processes, on the same rows, model, LoRA and batch.

    python -m benchmarks.training --gsm8k train.jsonl
    python -m benchmarks.training --workloads sft-gsm8k --stock micro-1 padded padding-free

Only steps are timed, and only real tokens are counted. Exits with 1 when a target is missed.
"""

import argparse
import math
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import comparison, models, rows
from benchmarks.comparison import MEMORY_WORKLOAD, Figures
from benchmarks.options import make_parser, positive
from benchmarks.report import Report, spread
from benchmarks.runner import TrialError, in_fresh_process, make_spec, run_trial, write_data
from benchmarks.trial import Trial
from benchmarks.workloads import ALL_WORKLOADS, CPU_STOCK, GPU_STOCK, STOCK_SETTINGS, WORKLOADS
from tuneyard.data.rendering.render import Renderer
from tuneyard.training.check.device import describe_machine
from tuneyard.training.check.flops import FORMULA
from tuneyard.training.check.inputs import SHAPES, WORDS, write_random_model

TOKENIZER_PROBLEMS = 2000


def parse_arguments(given: list[str] | None) -> argparse.Namespace:
    parser = make_parser("training", __doc__)
    parser.add_argument("--pairs", type=Path, metavar="FILE", help="Alpaca-style preference JSON; default: generated")
    parser.add_argument("--random", choices=SHAPES, help="random weights in this shape, in place of --model")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*ALL_WORKLOADS, "memory"],
        help="default: all but gpu-*; spdl-recipe only with --random",
    )
    parser.add_argument("--stock", nargs="+", choices=STOCK_SETTINGS, help="default: those that may be the fastest")
    parser.add_argument("--steps", type=positive, help="timed steps; default: 1 on the CPU, 20 on a GPU")
    parser.add_argument("--warmup", type=int, help="untimed steps before them; default: 1 on the CPU, 5 on a GPU")
    parser.add_argument("--batch-size", type=positive, help="default: the workload's own")
    parser.add_argument("--small-budget", type=positive, default=256, help="tokens a pass, for the second memory row")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument(
        "--precision", choices=["bf16", "fp32"], help="for both sides; default: Tuneyard's default here"
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="end after this long, with what is measured")
    arguments = parser.parse_args(given)
    if arguments.random and arguments.model:
        parser.error("give --random or --model, not both")
    if (arguments.warmup or 0) < 0:
        parser.error("--warmup cannot be negative")
    return arguments


def fill_in_defaults(arguments: argparse.Namespace, cpu: bool, precision: str) -> None:
    arguments.cpu, arguments.precision = cpu, precision
    arguments.steps = arguments.steps or (1 if cpu else 20)
    if arguments.warmup is None:
        arguments.warmup = 1 if cpu else 5
    usual = [name for name in WORKLOADS if arguments.random or name != "spdl-recipe"]
    arguments.workloads = arguments.workloads or [*usual, "memory"]


def prepare_model(arguments: argparse.Namespace, scratch: Path) -> Path:
    if not arguments.random:
        return arguments.model or models.smollm2_folder()
    texts = [text for problem in rows.problems(arguments.gsm8k, TOKENIZER_PROBLEMS) for text in problem]
    texts += [" ".join(WORDS + rows.TEAMS)] * TOKENIZER_PROBLEMS
    in_fresh_process(write_random_model, scratch / "model", arguments.random, texts, arguments.cpu)
    return scratch / "model"


def choose_trainers(name: str, arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Each side and setting once, so that the speed and memory rows share their runs."""
    chosen = []
    if name in arguments.workloads:
        chosen.append(("ours", "automatic"))
        if name == "spdl-recipe":
            # A larger model's padded batch may not fit without checkpointing.
            chosen += [("spdl_recipe", "plain"), ("spdl_recipe", "checkpointed")]
        else:
            # Only TRL's SFT has a padding-free mode.
            sft = ALL_WORKLOADS[name].method == "sft"
            keys = (
                arguments.stock
                or ALL_WORKLOADS[name].stock
                or (CPU_STOCK[ALL_WORKLOADS[name].method] if arguments.cpu else GPU_STOCK)
            )
            chosen += [("stock", key) for key in keys if sft or not STOCK_SETTINGS[key].padding_free]
    if name == MEMORY_WORKLOAD and "memory" in arguments.workloads:
        chosen += [("ours", "automatic"), ("stock", "micro-1"), ("ours", "small-budget"), ("stock", "padded")]
    return list(dict.fromkeys(chosen))


def plan_trials(name: str, arguments: argparse.Namespace, model: Path, scratch: Path) -> list[Trial]:
    workload, steps = ALL_WORKLOADS[name], arguments.warmup + arguments.steps
    workload = replace(workload, batch_size=arguments.batch_size or workload.batch_size)
    count = steps * workload.batch_size
    is_dpo = workload.method == "dpo"
    problems = rows.preferences(arguments.pairs, count) if is_dpo else rows.problems(arguments.gsm8k, count)
    # Compiling for a CPU takes longer than all the rest.
    training = {"precision": arguments.precision, "compile": workload.compile and not arguments.cpu}
    spec = make_spec(workload, steps, **training)
    source, tokens = write_data(
        scratch / name, workload.make_rows(problems, Renderer.load(model).tokenizer), model, spec
    )
    return [
        Trial(
            side=side,
            setting=setting,
            spec=make_spec(workload, steps, token_budget=arguments.small_budget, **training)
            if setting == "small-budget"
            else spec,
            model=model,
            rows=source,
            tokens=tokens,
            cpu=arguments.cpu,
        )
        for side, setting in choose_trainers(name, arguments)
    ]


def measure(
    report: Report, name: str, trials: list[Trial], arguments: argparse.Namespace, peak_flops: float
) -> dict[str, Figures]:
    """Each trainer's medians. One that fails, as a padded batch may for lack of memory, has none."""
    runs: dict[str, list[Figures]] = defaultdict(list)
    for repeat in range(arguments.repeats):
        # Every other repeat runs backwards, so that a machine that speeds up or slows down favours no side.
        for trial in reversed(trials) if repeat % 2 else trials:
            trainer = f"{trial.side} {trial.setting}"
            facts = {"workload": name, "trainer": trainer, "repeat": repeat + 1}
            try:
                outcome = run_trial(
                    trial, None if arguments.minutes == math.inf else arguments.ends_at - time.monotonic()
                )
            except TrialError as error:
                report.add("failures", f"{name:18} {trainer:26} FAILED with {error}", **facts, error=str(error))
                continue
            figures = comparison.figures_of(name, trial, outcome, arguments.warmup, peak_flops)
            runs[trainer].append(figures)
            line = "\n  warning: ".join([figures.line(name, trainer), *outcome.warnings])
            report.add("runs", line, **facts, **asdict(figures), **outcome.model_dump())
    for trainer in sorted(runs.keys() - {comparison.OURS, comparison.OURS_SMALL}):
        pairs = zip(runs.get(comparison.OURS, []), runs[trainer], strict=False)
        if ratios := [ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs]:
            line = f"{name:18} times as fast as {trainer}: {spread(ratios)}"
            report.add("ratios", line, workload=name, trainer=trainer, ratios=ratios)
    return {trainer: comparison.medians(figures) for trainer, figures in runs.items()}


def main(given: list[str] | None = None) -> None:
    arguments = parse_arguments(given)
    arguments.ends_at = time.monotonic() + 60 * arguments.minutes
    machine = in_fresh_process(describe_machine, arguments.cpu or None, arguments.precision)
    fill_in_defaults(arguments, machine["cpu"], machine["precision"])
    report = Report(
        arguments.json,
        device=machine["device"],
        matmul_peak_gflops=round(machine["peak_flops"] / 10**9, 1),
        model=f"random {arguments.random}" if arguments.random else str(arguments.model or models.SMOLLM2),
        rows=rows.describe_source(arguments.gsm8k),
        pairs=arguments.pairs.name if arguments.pairs else "generated",
        steps=f"{arguments.steps} timed, after {arguments.warmup} to warm up",
        repeats=arguments.repeats,
        gpu_packages=", ".join(filter(find_spec, ("liger_kernel", "flash_attn", "vllm"))) or "none",
        formula=FORMULA,
    )
    with tempfile.TemporaryDirectory() as scratch:
        model = prepare_model(arguments, Path(scratch))
        names = [name for name in ALL_WORKLOADS if choose_trainers(name, arguments)]
        trials = {name: plan_trials(name, arguments, model, Path(scratch)) for name in names}
        print(comparison.HEADING, flush=True)
        results = {name: measure(report, name, trials[name], arguments, machine["peak_flops"]) for name in names}

    print(f"\nMedians\n{comparison.HEADING}")
    for name, trainers in results.items():
        for trainer, figures in trainers.items():
            report.add("medians", figures.line(name, trainer), workload=name, trainer=trainer, **asdict(figures))
    print()
    for name, trainers in results.items():
        if name in arguments.workloads:
            comparison.judge_speed(report, name, trainers, arguments.cpu, arguments.precision)
    if "memory" in arguments.workloads:
        comparison.judge_memory(report, results[MEMORY_WORKLOAD])
    report.finish()


if __name__ == "__main__":
    main()
