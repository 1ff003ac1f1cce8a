"""A progress bar for a notebook or a terminal, and plain lines for a log. All but the first go to standard error."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from tuneyard.common.terminal import printable
from tuneyard.spec.api import Dataset, Evaluation, Export, Job

ShowProgress = Callable[[float | None, str], None]
"""Takes the share that is done, where that is known, and what is going on."""

_LINE_SECONDS = 10


def progress_bar(is_wanted: bool = True) -> AbstractContextManager[ShowProgress]:
    if not is_wanted:
        return nullcontext(lambda share, text: None)
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if hasattr(shell, "kernel"):
        return nullcontext(_in_notebook())
    return _in_terminal() if sys.stderr.isatty() else _as_lines()


def _in_notebook() -> ShowProgress:
    """Plain HTML, so that it needs no widgets and is still there in the saved notebook."""
    from IPython.display import DisplayHandle

    handle, is_drawn = DisplayHandle(), False

    def show(share: float | None, text: str) -> None:
        nonlocal is_drawn
        value = "" if share is None else f' value="{share:.4f}"'
        page = {"text/plain": text, "text/html": f"<progress{value}></progress> {html.escape(text)}"}
        (handle.update if is_drawn else handle.display)(page, raw=True)
        is_drawn = True

    return show


@contextmanager
def _in_terminal() -> Iterator[ShowProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
    columns = BarColumn(bar_width=24), TimeElapsedColumn(), words
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=1)
        yield lambda share, text: progress.update(bar, completed=share or 0, description=printable(text))


@contextmanager
def _as_lines() -> Iterator[ShowProgress]:
    printed, latest, printed_at = "", "", 0.0

    def flush() -> None:
        nonlocal printed, printed_at
        if latest != printed:
            print(printable(latest), file=sys.stderr, flush=True)
            printed, printed_at = latest, time.monotonic()

    def show(share: float | None, text: str) -> None:
        nonlocal latest
        latest = text
        # Another first word is another stage. Within one, the count goes up too fast for a log.
        if text.split()[:1] != printed.split()[:1] or time.monotonic() - printed_at > _LINE_SECONDS:
            flush()

    yield show
    flush()


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def job_progress(job: Job) -> tuple[float | None, str]:
    share = job.step / job.total_steps if job.total_steps else None
    if job.status == "validating":
        return job.validation_progress, job.waiting_reason or "Checking the data"
    if job.status == "queued":
        place = f" at place {job.queue_place}" if job.queue_place else ""
        return share, f"Queued{place}. {job.waiting_reason or ''}".strip()
    if job.status == "running" and not (job.phase in ("training", "saving") and job.latest_metrics):
        return share, (job.phase or "starting").replace("_", " ").capitalize()
    steps = f"{job.step:,}" + (f" of {job.total_steps:,}" if job.total_steps else "")
    if job.status != "running":
        return 1 if job.status == "succeeded" else share, f"{job.status.capitalize()} at step {steps}"
    metric = "reward" if job.method == "grpo" else "loss"
    value = f", {metric} {job.latest_metrics[metric]:.3g}" if metric in job.latest_metrics else ""
    return share, f"Step {steps}{value}" + (f", {duration(job.seconds_left)} left" if job.seconds_left else "")


def dataset_progress(dataset: Dataset) -> tuple[float | None, str]:
    if dataset.status == "validating":
        return dataset.validation_progress, dataset.waiting_reason or f"Checking {dataset.name}"
    if dataset.status == "stored" or dataset.size is None:
        return 1, f"{dataset.name}: {dataset.status}"
    return 1, f"{dataset.name}: {dataset.valid:,} of {dataset.rows:,} rows are usable"


def evaluation_progress(evaluation: Evaluation) -> tuple[float | None, str]:
    return evaluation.progress, evaluation.doing or evaluation.waiting_reason or evaluation.status.capitalize()


def export_progress(export: Export) -> tuple[float | None, str]:
    return export.progress, export.doing or export.waiting_reason or export.status.capitalize()
