"""Reinforcement learning beside stock TRL: a step of three-turn episodes, and the time to a held-out reward.

    python -m benchmarks.reinforcement [--parts episodes learning]

`episodes` plays examples/shop with its warmed-up model, and with a reward by chance, so that no group is skipped.
`learning` trains the GRPO demo's task until the held-out reward reaches a mark, and counts only the steps' time.
Each run has a fresh process. Exits with 1 when a target is missed.
"""

import argparse
import json
import math
import runpy
import tempfile
from importlib.resources import files
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks import models
from benchmarks.options import model_folder, positive
from benchmarks.platform.server import running_platform
from benchmarks.report import Report
from benchmarks.runner import REPOSITORY, in_fresh_process, run_trial
from benchmarks.serving import exported
from benchmarks.trial import Trial
from tuneyard.cli.commands.demo import DEMOS
from tuneyard.common.addresses import AddressPolicy
from tuneyard.rewards.environments.instances import describe
from tuneyard.spec.environment import Environment
from tuneyard.spec.job import JobSpec
from tuneyard.training.check.device import describe_machine
from tuneyard.training.check.inputs import write_tokens

LEAST_SPEEDUP, MOST_OF_THE_TIME = 4, 1 / 3
MARK, MOST_STEPS = 0.5, 30
_BY_CHANCE = """

class ByChance(Shop):
    def get_reward(self):
        return random.SystemRandom().random()
"""
SHOP = runpy.run_path(str(REPOSITORY / "examples/shop/train.py"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reinforcement", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=["episodes", "learning"], default=["episodes", "learning"])
    parser.add_argument("--model", type=model_folder, metavar="FOLDER", help="default: SmolLM2-135M-Instruct")
    parser.add_argument(
        "--warmed", type=model_folder, metavar="FOLDER", help="the example's warm-up, merged; default: train it"
    )
    parser.add_argument("--stock", nargs="+", default=["micro-4"], help="TRL's settings; the quickest counts")
    parser.add_argument("--steps", type=positive, default=2, help="of episodes, after an untimed one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--redraws", type=int, nargs="+", default=[], help="further values of grpo.redraws to time")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args()


def warmed_up(model: Path, cpu: bool, folder: Path) -> Path:
    tools = describe(Environment(**SHOP["ENVIRONMENT"]), AddressPolicy())[0]
    (rows := folder / "warm-up.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in SHOP["warm_up_rows"](tools))
    )
    with running_platform(folder, model, cpu) as api:
        api.steps_when_done(job := api.submit(api.upload(rows), SHOP["WARM_UP"]))
        return exported(api, job, folder / "warmed", format="merged")


def spec_of(**settings: Any) -> JobSpec:
    given = {"model": "benchmark", "datasets": ["rows"], "evaluation": {"fraction": 0}}
    return JobSpec.model_validate(given | settings).resolved("grpo")


def time_episodes(model: Path, cpu: bool, arguments: argparse.Namespace, folder: Path, report: Report) -> None:
    environment = SHOP["ENVIRONMENT"] | {"source": SHOP["ENVIRONMENT"]["source"] + _BY_CHANCE, "class": "ByChance"}
    training = {"max_steps": 1 + arguments.steps, "batch_size": 2, "shuffle": False}
    spec = spec_of(training=training, grpo={"environment": environment, "max_completion_tokens": 160})
    asked = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in SHOP["questions"]()[::7]]
    rows, tokens = write_tokens(folder / "episodes", asked, model, spec)
    seconds = {}
    for side, setting in [("ours", "automatic"), *(("stock", one) for one in arguments.stock)]:
        trial = Trial(
            side=side, setting=setting, spec=spec, model=model, rows=rows, tokens=tokens, cpu=cpu, has_own_reward=True
        )
        steps = run_trial(trial).steps[1:]
        seconds[setting], sampled = median(one.seconds for one in steps), fmean(one.reply_tokens or 0 for one in steps)
        line = f"{side} ({setting}): {seconds[setting]:.1f} s a step, {sampled:.0f} sampled tokens an episode"
        report.add("episodes", line, side=side, setting=setting, seconds=[one.seconds for one in steps])
    speedup = min(seconds[setting] for setting in arguments.stock) / seconds["automatic"]
    report.target("a step of three-turn episodes", speedup, "at least", LEAST_SPEEDUP)


def time_learning(model: Path, cpu: bool, arguments: argparse.Namespace, folder: Path, report: Report) -> None:
    demo = DEMOS["grpo"]
    train, test = (
        [json.loads(line) for line in (files("tuneyard.data") / f"examples/{name}.jsonl").read_text().splitlines()]
        for name in (demo.data, f"{demo.data}-test")
    )
    others = {f"ours, redraws {count}": ("ours", "automatic", {"redraws": count}) for count in arguments.redraws}
    stocks = {f"stock, {setting}": ("stock", setting, {}) for setting in arguments.stock}
    contenders, seconds = {"ours": ("ours", "automatic", {})} | stocks | others, dict[str, list[float]]()
    for seed in arguments.seeds:
        for name, (side, setting, grpo) in contenders.items():
            training = demo.settings["training"] | {"max_steps": MOST_STEPS, "scheduler": "constant", "seed": seed}
            spec = spec_of(training=training, grpo=demo.settings["grpo"] | grpo, evaluation={"steps": 2})
            (rows, tokens), held_out = (
                write_tokens(folder / stem, some, model, spec) for stem, some in (("train", train), ("test", test))
            )
            where = {"model": model, "rows": rows, "tokens": tokens, "cpu": cpu, "held_out": held_out, "mark": MARK}
            outcome = run_trial(Trial(side=side, setting=setting, spec=spec, has_own_reward=True, **where))
            took = sum(one.seconds for one in outcome.steps) if outcome.held_out_reward >= MARK else math.inf
            seconds.setdefault(name, []).append(took)
            line = (
                f"{name}, seed {seed}: {outcome.held_out_reward:.2f} after {len(outcome.steps)} steps and {took:.1f} s"
            )
            report.add("learning", line, name=name, seed=seed, steps=len(outcome.steps), seconds=took)
    share = fmean(seconds["ours"]) / min(fmean(seconds[name]) for name in stocks)
    measured = share if 0 < share < math.inf else None
    report.target(f"time to a held-out reward of {MARK}, against TRL's", measured, "at most", MOST_OF_THE_TIME, "%")


def main() -> None:
    arguments = parse_arguments()
    machine, model = (
        in_fresh_process(describe_machine, arguments.cpu or None),
        arguments.model or models.smollm2_folder(),
    )
    report = Report(arguments.json, device=machine["device"], model=str(arguments.model or models.SMOLLM2))
    with tempfile.TemporaryDirectory() as scratch:
        folder, cpu = Path(scratch), machine["cpu"]
        if "episodes" in arguments.parts:
            time_episodes(arguments.warmed or warmed_up(model, cpu, folder), cpu, arguments, folder, report)
        if "learning" in arguments.parts:
            time_learning(model, cpu, arguments, folder, report)
    report.finish()


if __name__ == "__main__":
    main()
