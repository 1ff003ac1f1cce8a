"""What the commands print. Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuneyard.common.terminal import printable

if TYPE_CHECKING:
    from tuneyard.spec.api import Dataset, Evaluation, Export, Job, Origin
    from tuneyard.spec.dataset import Problem
    from tuneyard.spec.preflight import Preflight
    from tuneyard.spec.sweep import Sweep

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to list, from the newest.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

# 2 is for a command line that makes no sense.
_EXIT_CODES = {"succeeded": 0, "failed": 1, "cancelled": 3}
INTERRUPTED = 130


def echo(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def echo_err(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def list_by_default(app: typer.Typer, list_command: Callable[..., None]) -> None:
    """Makes `jobs` mean `jobs list`, and `jobs --json show ID` mean `jobs show ID --json`."""

    @app.callback(invoke_without_command=True)
    def callback(context: typer.Context, as_json: AsJson = False) -> None:
        if context.invoked_subcommand is None:
            list_command(as_json=as_json)
        elif as_json:
            context.default_map = {context.invoked_subcommand: {"as_json": True}}


def echo_json(value: Any, *, one_line: bool = False) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value), indent=None if one_line else 2), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], when_empty: str) -> None:
    """In a terminal, aligned. In a pipe, with tabs and no headings, as `cut` and `grep` want it."""
    from rich.console import Console
    from rich.table import Table

    cells = [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]
    if not cells:
        echo_err(when_empty)
    elif not sys.stdout.isatty():
        echo(*("\t".join(row) for row in cells))
    else:
        drawn = Table(box=None, header_style="bold", pad_edge=False)
        for place, heading in enumerate(headings):
            # An id that is cut short cannot be copied.
            drawn.add_column(heading, no_wrap=place == 0)
        for row in cells:
            drawn.add_row(*row)
        Console(markup=False, emoji=False, highlight=False).print(drawn)


def brief(text: str | None) -> str:
    line = " ".join((text or "").split())
    return line if len(line) <= 80 else f"{line[:79]}…"


def moment(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M}"


def describe_problem(problem: "Problem") -> str:
    where = ", ".join(filter(None, [getattr(problem, "dataset", None), f"line {problem.line}" if problem.line else ""]))
    return f"{where}: {problem.level}: {problem.message}".removeprefix(": ")


def echo_dataset(dataset: "Dataset", as_json: bool) -> None:
    return echo_json(dataset) if as_json else echo(*_describe_dataset(dataset))


def _describe_dataset(dataset: "Dataset") -> list[str]:
    suits = f", for {' or '.join(map(str.upper, dataset.methods))}" if dataset.methods else ""
    if dataset.status == "validating":
        state = f"{(dataset.waiting_reason or 'It is being checked').rstrip('.')}."
    elif dataset.status == "stored":
        state = "A batch's file, which is not read as rows."
    elif dataset.size is None:
        state = "It has no file."
    else:
        state = f"{dataset.valid:,} of {dataset.rows:,} rows are usable{suits}."
    lines = [
        f"{dataset.id}  {dataset.name}  {dataset.status}",
        f"{state} Stored in {dataset.region}.",
        *([f"Its source is {dataset.url}"] if dataset.url else []),
        *([f"Fetched at revision {dataset.hub_revision[:12]}."] if dataset.hub_revision else []),
        *(_describe_origin(dataset.origin) if dataset.origin else []),
        *map(describe_problem, dataset.problems),
    ]
    origin = dataset.origin if dataset.status == "invalid" and dataset.size is None else None
    # Once every prompt is answered, the error itself says whether resuming can help.
    if origin and origin.answered < max(1, origin.prompts):
        lines.append(f"To go on: tuneyard datasets resume {dataset.id}")
        if origin.answered:
            lines.append(f"To keep the replies so far: tuneyard datasets stop {dataset.id}")
    return lines


def _describe_origin(origin: "Origin") -> list[str]:
    kept = f" Rows kept: {origin.rows:,}." if origin.rows else ""
    price = "" if origin.price is None else f" At your prices: {origin.price:,.2f}."
    lines = [
        f"The teacher is {origin.teacher}, and the prompts are from {origin.source_name}.",
        origin.prompts and f"Prompts answered: {origin.answered:,} of {origin.prompts:,}.{kept}",
        *(f"Left out: {count:,}, since {why}." for why, count in origin.left_out.items()),
        origin.example and f"For example: {origin.example}",
        origin.input_tokens and f"Tokens: {origin.input_tokens:,} in, {origin.output_tokens:,} out.{price}",
    ]
    return [line for line in lines if isinstance(line, str) and line]


def describe_preflight(report: "Preflight") -> list[str]:
    from tuneyard.client.progress import duration

    about = "about " if report.sampled else ""
    facts = {
        "Rows": f"{about}{report.train_rows:,} to train on, {report.evaluation_rows:,} to evaluate on, "
        f"{report.left_out_rows:,} left out",
        "Tokens": f"{about}{report.tokens:,}, {report.trained_tokens:,} of them trained; "
        f"the longest row has {report.longest_row:,}",
        "Steps": f"{report.steps:,}",
        "Chosen": ", ".join(f"{path} {value:g}" for path, value in report.chosen.items()),
        "Memory": report.memory_gib and f"about {report.memory_gib:.1f} GiB on each device",
        "Time": report.seconds and f"about {duration(report.seconds)}",
    }
    return [*(f"{name:8}{fact}" for name, fact in facts.items() if fact), *map(describe_problem, report.problems)]


def describe_job(job: "Job", url: str) -> list[str]:
    from tuneyard.client.progress import job_progress

    where, method = job.spec["resources"], f"{job.method.upper()} of " if job.method else ""
    machines = f"{where['machines']} machines of " if where.get("machines", 1) > 1 else ""
    lines = [
        f"{job.id}  {job.name}",
        f"{method}{job.model} on {machines}{where['gpus']} × {where['gpu_type']} in {where['region']}",
        job_progress(job)[1],
        job.early_stop_reason,
        job.error and job.error.message,
        job.error and job.error.resumable and f"To try again from its last checkpoint: tuneyard jobs resume {job.id}",
        *describe_verdict(job),
        f"{url}/jobs/{job.id}",
    ]
    return [line for line in lines if isinstance(line, str) and line]


def describe_verdict(job: "Job") -> list[str]:
    from tuneyard.spec import verdict_text

    if (found := job.evaluation) is None:
        return []
    words = f"Verdict: {found.verdict.replace('_', ' ')}. {verdict_text.explanation(found)}"
    return [line for line in (words, verdict_text.caveat(found), found.advice and found.advice.cause) if line]


def exit_as(work: "Job | Export | Sweep | Evaluation") -> typer.Exit:
    """An end that this release does not know is no success."""
    return typer.Exit(_EXIT_CODES.get(work.status, 1) if work.ended_at else 0)
