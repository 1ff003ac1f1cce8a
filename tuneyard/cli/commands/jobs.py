"""`tuneyard jobs`"""

from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tuneyard.cli.connecting import Server, connect, known_server
from tuneyard.cli.loading import warn_of_precision
from tuneyard.cli.output import (
    INTERRUPTED,
    AsJson,
    Limit,
    Yes,
    brief,
    describe_job,
    echo,
    echo_err,
    echo_json,
    exit_as,
    list_by_default,
    moment,
    table,
)
from tuneyard.common.errors import ConflictError, TuneyardError
from tuneyard.common.sizes import size_text
from tuneyard.spec.statuses import JobStatus

if TYPE_CHECKING:
    from tuneyard.client import Client
    from tuneyard.spec.api import Job, WorkEvent

app = typer.Typer(help="The team's jobs. With no command, lists them.")


def _complete(incomplete: str) -> list[tuple[str, str]]:
    from tuneyard.client import Client

    try:
        recent = list(islice(Client().jobs(), 50))
    except TuneyardError:
        return []
    return [(job.id, job.status) for job in recent if job.id.startswith(incomplete)]


JobId = Annotated[str, typer.Argument(metavar="JOB", help="Its id.", autocompletion=_complete)]


@app.command("list")
def list_jobs(
    status: Annotated[JobStatus | None, typer.Option(help="Only the jobs that have it.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List the jobs, newest first."""
    found = list(islice(connect().jobs(status=status), limit))
    if as_json:
        return echo_json(found)
    rows = (
        (
            job.id,
            job.name,
            job.status,
            f"{job.step}/{job.total_steps}" if job.total_steps else job.step,
            job.evaluation.verdict.replace("_", " ") if job.evaluation else "",
            moment(job.created_at),
        )
        for job in found
    )
    empty = f"No job is {status}." if status else "There are no jobs yet. Start one with `tuneyard train FILE.yaml`."
    return table(["ID", "NAME", "STATUS", "STEP", "VERDICT", "SUBMITTED"], rows, empty)


list_by_default(app, list_jobs)


def report(client: "Client", job: "Job", as_json: bool) -> None:
    return echo_json(job) if as_json else echo(*describe_job(job, client.url))


@app.command()
def show(job: JobId, as_json: AsJson = False) -> None:
    """Show a job's progress, warnings, error or verdict."""
    found = (client := connect()).job(job)
    client.warning_log.log_job(found)
    report(client, found, as_json)


@app.command()
def predictions(
    job: JobId,
    show: Annotated[Literal["all", "fixed", "broken", "wrong"], typer.Option(help="Which rows.")] = "all",
    as_json: AsJson = False,
) -> None:
    """List the held-out rows behind a job's verdict, with each model's reply."""
    found = connect().predictions(job, show)
    if as_json:
        return echo_json(found)
    sides = found[0].replies if found else {}
    rows = (
        (row.line, row.change, *map(brief, [row.prompt, row.reference, *(one.text for one in row.replies.values())]))
        for row in found
    )
    none_yet = "There are no rows. A job has predictions once it has a verdict on a task, and free text has none."
    empty = none_yet if show == "all" else f"There are no {show} rows."
    return table(["LINE", "CHANGE", "PROMPT", "EXPECTED", *map(str.upper, sides)], rows, empty)


@app.command()
def watch(job: JobId, as_json: AsJson = False) -> None:
    """Follow a job to its end. Exits with 0 if it succeeds, 1 if it fails and 3 if it is cancelled."""
    _follow(known_server(), job, as_json)


def _follow(server: Server, job_id: str, as_json: bool) -> None:
    try:
        ended = server.client.wait(job_id, check=False)
    except KeyboardInterrupt:
        raise _leave(server, job_id) from None
    report(server.client, ended, as_json)
    raise exit_as(ended)


def _leave(server: Server, job_id: str) -> typer.Exit:
    if server.ends_with_command:
        pause_or_cancel(server.client, job_id)
        echo_err("", f"The job saves a checkpoint and stops. Go on from there with `tuneyard jobs resume {job_id}`.")
    else:
        echo_err(
            "",
            f"The job goes on. Follow it with `tuneyard jobs watch {job_id}`, or end it with `tuneyard jobs cancel`.",
        )
    return typer.Exit(INTERRUPTED)


def pause_or_cancel(client: "Client", job_id: str) -> None:
    """Call this before a temporary server stops. Otherwise the job would take the devices at the next start."""
    # It may just have ended.
    with suppress(ConflictError):
        (client.cancel if client.job(job_id).status == "validating" else client.pause)(job_id)


@app.command()
def logs(
    job: JobId,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on to the job's end, and exit as it does.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every event, one JSON object a line.")] = False,
) -> None:
    """Print a job's log."""
    server = known_server()
    try:
        for event in server.client.events(job, follow=follow):
            if as_json:
                echo_json(event, one_line=True)
            elif line := _describe(event):
                echo(f"{datetime.fromtimestamp(event.time):%Y-%m-%d %H:%M:%S} {line}")
    except KeyboardInterrupt:
        raise _leave(server, job) if follow else typer.Exit(INTERRUPTED) from None
    if follow:
        raise exit_as(server.client.job(job))


def _describe(event: "WorkEvent") -> str | None:
    data = event.data
    match event.type:
        case "log":
            return f"{data['level']}: {data['message']}" if data["level"] in ("warning", "error") else data["message"]
        case "status":
            return f"The job's status is {data['status']}."
        case "waiting" | "early_stop":
            return data["reason"]
        case "step":
            shown = (f"{name} {data['metrics'][name]:.4g}" for name in ("loss", "reward") if name in data["metrics"])
            return f"Step {data['step']}: {', '.join(shown)}"
        case "score":
            return f"Step {data['step']}: held-out {data['metric']} {data['value']:.4g}"
        case "checkpoint":
            return f"Stored the {data['kind']} of step {data['step']} as {data['id']}."
    return None


@app.command()
def pause(job: JobId, as_json: AsJson = False) -> None:
    """Have a job save a checkpoint and free its GPUs."""
    report(client := connect(), client.pause(job), as_json)


@app.command()
def resume(
    job: JobId,
    machines: Annotated[int | None, typer.Option(min=1, help="Go on with this many machines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Queue a paused job again, or one whose failure allows it. A server started for this stays until it ends."""
    server = known_server()
    resumed = server.client.resume(job, machines=machines)
    return _follow(server, job, as_json) if server.ends_with_command else report(server.client, resumed, as_json)


@app.command()
def cancel(job: JobId, as_json: AsJson = False) -> None:
    """End a job now. Its checkpoints stay."""
    report(client := connect(), client.cancel(job), as_json)


@app.command()
def defaults(
    max_hours: Annotated[float | None, typer.Option(min=0, help="Set the time limit of new jobs; 0 for none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the team's jobs get where they say nothing. Its owners can change that."""
    client = connect()
    found = client.job_defaults() if max_hours is None else client.set_job_defaults(max_hours=max_hours or None)
    return echo_json(found) if as_json else echo(f"max_hours: {found['max_hours'] or 'no limit'}")


@app.command()
def checkpoints(job: JobId, as_json: AsJson = False) -> None:
    """List a job's checkpoints."""
    found = connect().checkpoints(job)
    if as_json:
        return echo_json(found)
    rows = ((item.id, item.step, size_text(item.size), item.name or "best" * item.is_best) for item in found)
    return table(["ID", "STEP", "SIZE", "NOTE"], rows, "The job has no checkpoints.")


@app.command()
def download(
    job: JobId,
    folder: Annotated[Path | None, typer.Argument(help="Default: a folder named by the id.")] = None,
    checkpoint: Annotated[str | None, typer.Option(help="A checkpoint's id, in place of the result.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other weights that are there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a job's result. Run it again to go on with a download that was cut off."""
    from tuneyard.cli.output_folder import OutputFolder, OutputRecord

    client, target = connect(), OutputFolder(folder or Path(checkpoint or job))
    record = target.record
    if record is None or (record.job, record.checkpoint) != (job, checkpoint):
        if not overwrite:
            target.require_no_weights("Give another folder, or --overwrite.")
        record = OutputRecord(job=job, checkpoint=checkpoint)
    target.fill(lambda staging: client.download(job, staging, checkpoint=checkpoint), record)
    warn_of_precision(target.path)
    return echo_json({"folder": target.path.absolute()}) if as_json else echo(f"Saved to {target.path}")


@app.command()
def tensorboard(
    job: JobId,
    folder: Annotated[Path, typer.Argument(help="Each job gets a folder in it.")] = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """Download a job's metrics so far, for `tensorboard --logdir FOLDER`."""
    saved = connect().download_tensorboard(job, folder)
    return echo_json({"file": saved.absolute()}) if as_json else echo(f"Saved to {saved}")


@app.command()
def delete(job: JobId, yes: Yes = False) -> None:
    """Delete a job that has ended, with its result, checkpoints and exports."""
    client = connect()
    found = client.job(job)
    if not yes:
        typer.confirm(f"Delete {found.name!r} and its weights for good?", abort=True, err=True)
    client.delete_job(found)
    echo(f"Deleted {found.id}.")
