"""`tuneyard demo`: start the platform, and teach a small model to route support tickets."""

import sys
import time
from typing import TYPE_CHECKING, Any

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
TRAINING = {"max_steps": 18, "batch_size": 3, "learning_rate": 1.5e-3}

_POLL_SECONDS = 1
_PORTS_TRIED = 20


def demo(home: Home = DEFAULT_HOME, port: Port = 8000, devices: Devices = "auto") -> None:
    """Start the platform and fine-tune a small model on a bundled example."""
    from tuneyard.client.api import Client

    print("Starting Tuneyard…", flush=True)
    with embedded_platform(home, "127.0.0.1", _free_port_from(port), None, devices) as platform:
        announce(platform)
        client = Client(platform.credentials["url"], platform.credentials["api_key"])
        job = _submit(client)
        print(f"\nTeaching {MODEL} to route support tickets. Watch at {platform.url}/jobs/{job['id']}", flush=True)
        if (job := _follow(platform, client, job)) is None:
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


def _submit(client: "Client") -> Any:
    train, test = (client.upload(EXAMPLES[name]) for name in ("support-tickets.jsonl", "support-tickets-test.jsonl"))
    return client.submit(
        {
            "name": "Demo: route support tickets",
            "method": "sft",
            "model": MODEL,
            "datasets": [train["id"]],
            "training": TRAINING,
            "evaluation": {"dataset": test["id"], "sample_tokens": 20},
        }
    )


def _follow(platform: Platform, client: "Client", job: Any) -> Any:
    """The job once it has ended, or None after Ctrl-C."""
    columns = [BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)]
    with Progress(*columns, refresh_per_second=2) as progress:
        bar, polled_at, said = progress.add_task("", total=TRAINING["max_steps"]), 0.0, ""
        while job["ended_at"] is None:
            if not platform.family.tend():
                return None
            if time.monotonic() - polled_at > _POLL_SECONDS:
                job, polled_at = client.job(job["id"]), time.monotonic()
                doing = job["waiting_reason"] or (job["phase"] or job["status"]).replace("_", " ")
                if job["phase"] == "training" and job["step"]:
                    doing = f"step {job['step']} of {job['total_steps']}, loss {job['latest_metrics']['loss']:.2f}"
                progress.update(bar, completed=job["step"], description=doing)
                # A bar is only drawn in a terminal.
                if not progress.console.is_terminal and doing != said:
                    print(said := doing, flush=True)
    return job


def _show_replies(evaluation: Any) -> None:
    if evaluation is None:
        raise TuneyardError("The job succeeded, but comparing the two models failed. Its log says why.")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print("\nTickets that it was not trained on:")
    for sample in evaluation["samples"]:
        console.print(f"\n  Ticket: {sample['prompt']}", style="bold")
        console.print(f"  Before: {' '.join(sample['base'].split())}", style="dim")
        console.print(f"  After:  {' '.join(sample['tuned'].split())}", style="green")
    console.print(f"\nThe loss on them went from {evaluation['base']:.2f} to {evaluation['tuned']:.2f}.")
