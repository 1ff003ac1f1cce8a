"""`tuneyard demo`: start the platform, and fine-tune a small model on a bundled example."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tuneyard.cli.embedded import Platform, embedded_platform
from tuneyard.cli.server import Port, require_free_port
from tuneyard.cli.up import DEFAULT_HOME, Home, announce
from tuneyard.cli.worker import Devices
from tuneyard.data.examples import EXAMPLES
from tuneyard.spec.errors import TuneyardError, UserError

if TYPE_CHECKING:
    from tuneyard.client.api import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_POLL_SECONDS = 1
_PORTS_TRIED = 20


@dataclass(frozen=True)
class Lesson:
    skill: str
    data: str
    """Trains on the example `DATA.jsonl`, and is judged on `DATA-test.jsonl`."""
    metric: str
    settings: dict[str, Any]


LESSONS = {
    "sft": Lesson(
        skill="route support tickets",
        data="support-tickets",
        metric="loss",
        settings={
            "training": {"max_steps": 18, "batch_size": 3, "learning_rate": 1.5e-3},
            "evaluation": {"sample_tokens": 20},
        },
    ),
    "grpo": Lesson(
        skill="name a trip's destination",
        data="destinations",
        metric="reward",
        settings={
            "training": {"max_steps": 20, "batch_size": 4, "learning_rate": 3e-4},
            "grpo": {"max_completion_tokens": 6, "rewards": [{"type": "exact_match", "input": "{{ reply.text }}"}]},
        },
    ),
}

Method = Annotated[Literal["sft", "grpo"], typer.Argument(help="Which method's example to train.")]


def demo(method: Method = "sft", home: Home = DEFAULT_HOME, port: Port = 8000, devices: Devices = "auto") -> None:
    """Start the platform and fine-tune a small model on a bundled example."""
    from tuneyard.client.api import Client

    lesson = LESSONS[method]
    print("Starting Tuneyard…", flush=True)
    with embedded_platform(home, "127.0.0.1", _free_port_from(port), None, devices) as platform:
        announce(platform)
        client = Client(platform.credentials["url"], platform.credentials["api_key"])
        job = _submit(client, method)
        print(f"\nTeaching {MODEL} to {lesson.skill}. Watch at {platform.url}/jobs/{job['id']}", flush=True)
        if (job := _follow(platform, client, job, lesson)) is None:
            return
        if job["status"] != "succeeded":
            raise TuneyardError(job["error"]["message"] if job["error"] else f"The job was {job['status']}.")
        _show_replies(job["evaluation"])
        if sys.stdin.isatty() and sys.stdout.isatty():
            print(f"\nStill serving at {platform.url}. Ctrl-C stops it; `tuneyard up` starts it again.")
            platform.family.serve()


def _free_port_from(first: int) -> int:
    for port in range(first, min(first + _PORTS_TRIED, 2**16)):
        try:
            require_free_port("127.0.0.1", port)
        except UserError:
            continue
        return port
    return first


def _submit(client: "Client", method: str) -> Any:
    lesson = LESSONS[method]
    train, test = (client.upload(EXAMPLES[f"{lesson.data}{ending}.jsonl"]) for ending in ("", "-test"))
    spec = {"name": f"Demo: {lesson.skill}", "method": method, "model": MODEL, "datasets": [train["id"]]}
    evaluation = lesson.settings.get("evaluation", {}) | {"dataset": test["id"]}
    return client.submit(spec | lesson.settings | {"evaluation": evaluation})


def _follow(platform: Platform, client: "Client", job: Any, lesson: Lesson) -> Any:
    """The job once it has ended, or None after Ctrl-C."""
    columns = [BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)]
    with Progress(*columns, refresh_per_second=2) as progress:
        bar, polled_at, said = progress.add_task("", total=lesson.settings["training"]["max_steps"]), 0.0, ""
        while job["ended_at"] is None:
            if not platform.family.tend():
                return None
            if time.monotonic() - polled_at > _POLL_SECONDS:
                job, polled_at = client.job(job["id"]), time.monotonic()
                doing = job["waiting_reason"] or (job["phase"] or job["status"]).replace("_", " ")
                if job["phase"] == "training" and job["step"]:
                    value = job["latest_metrics"][lesson.metric]
                    doing = f"step {job['step']} of {job['total_steps']}, {lesson.metric} {value:.2f}"
                progress.update(bar, completed=job["step"], description=doing)
                # A bar is only drawn in a terminal.
                if not progress.console.is_terminal and doing != said:
                    print(said := doing, flush=True)
    return job


def _show_replies(evaluation: Any) -> None:
    if evaluation is None:
        raise TuneyardError("The job succeeded, but comparing the two models failed. Its log says why.")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print("\nPrompts that it was not trained on:")
    for sample in evaluation["samples"]:
        console.print(f"\n  Prompt: {sample['prompt']}", style="bold")
        console.print(f"  Before: {' '.join(sample['base'].split())}", style="dim")
        console.print(f"  After:  {' '.join(sample['tuned'].split())}", style="green")
    change = f"from {evaluation['base']:.2f} to {evaluation['tuned']:.2f}"
    console.print(f"\nOn {evaluation['rows']} such prompts, the {evaluation['metric']} went {change}.")
    if interval := evaluation["interval"]:
        verdict = evaluation["verdict"].replace("_", " ")
        console.print(f"Verdict: {verdict}. The change's 95% interval is {interval[0]:+.2f} to {interval[1]:+.2f}.")
