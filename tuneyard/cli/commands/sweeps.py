"""`tuneyard sweep`, which starts one, and `tuneyard sweeps`."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from tuneyard.cli.commands.train import Overrides
from tuneyard.cli.connecting import Server, connect, known_server, some_server, started
from tuneyard.cli.output import (
    INTERRUPTED,
    AsJson,
    Limit,
    Yes,
    describe_preflight,
    describe_verdict,
    echo,
    echo_err,
    echo_json,
    exit_as,
    list_by_default,
    moment,
    table,
)
from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.client import Client, Sweep

app = typer.Typer(help="The team's sweeps. With no command, lists them.")
SweepId = Annotated[str, typer.Argument(metavar="SWEEP", help="Its id.")]


def sweep(
    source: Annotated[
        str, typer.Argument(metavar="JOB|FILE.yaml", help="A job's id, or a file with `job`, `trials` and `search`.")
    ],
    overrides: Overrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Start the sweep, and do not wait for it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find better settings for a job. Exits as `tuneyard jobs watch` does."""
    from tuneyard.cli import job_request
    from tuneyard.cli.files.sweep_file import read_sweep

    settings, asked = read_sweep(source, overrides)
    if asked:
        offered = (asked.settings["model"], asked.model_folder) if asked.model_folder else None
        server = started.enter_context(some_server(offered))
    else:
        server = known_server()
    if detach and server.ends_with_command:
        raise UserError("--detach needs a server that stays. Run `tuneyard up` first, or `tuneyard login`.")
    if asked:
        settings["job"], preflight = job_request.prepare(server.client, asked)
        if preflight.errors:
            echo_err(*describe_preflight(preflight))
            raise UserError("The preflight found errors, so the sweep was not started.")
    found = server.client.submit_sweep(settings)
    echo_err(f"Started {found.id}: {server.client.url}/sweeps/{found.id}")
    if not detach:
        found = _wait(server, found.id)
    _report(server.client, found, as_json)
    raise exit_as(found)


def _wait(server: Server, sweep_id: str) -> "Sweep":
    try:
        return server.client.wait_for_sweep(sweep_id, check=False)
    except KeyboardInterrupt:
        goes_on = "goes on when this server next runs" if server.ends_with_command else "goes on"
        echo_err("", f"The sweep {goes_on}. To follow it: tuneyard sweeps watch {sweep_id}")
        echo_err(f"To end it: tuneyard sweeps cancel {sweep_id}")
        raise typer.Exit(INTERRUPTED) from None


def _report(client: "Client", found: "Sweep", as_json: bool) -> None:
    from tuneyard.spec.sweep import value_text
    from tuneyard.spec.verdict_text import score_text

    if as_json:
        return echo_json(found)
    paths, rounds = list(found.search or {}), range(1, found.rounds + 1)
    rows = []
    for trial in found.trials:
        scores = {score.round: score_text(score.value, score.metric) for score in trial.scores}
        values = (value_text(trial.settings.get(path)) for path in paths)
        rows.append([trial.job or "deleted", trial.number, *values, *(scores.get(n, "") for n in rounds), trial.status])
    names = (path.partition(".")[2].upper() for path in paths)
    echo(f"{found.id}  {found.name}  {found.status}")
    table(["JOB", "TRIAL", *names, *(f"ROUND {number}" for number in rounds), "STATUS"], rows, "")
    if not found.error:
        echo(*(f"Trial {trial.number} failed. {trial.error.message}" for trial in found.trials if trial.error))
    echo(found.summary, *(f"{item.setting}: {item.finding}" for item in found.effects if item.is_clear))
    if found.best_job:
        echo(*describe_verdict(client.job(found.best_job)), f"For its weights: tuneyard jobs download {found.best_job}")
    return echo(f"{client.url}/sweeps/{found.id}")


@app.command("list")
def list_sweeps(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the sweeps, newest first."""
    found = list(islice(connect().sweeps(), limit))
    if as_json:
        return echo_json(found)
    rows = ((item.id, item.name, item.status, item.best_job or "", moment(item.created_at)) for item in found)
    empty = "There are no sweeps yet. Start one with `tuneyard sweep JOB`."
    return table(["ID", "NAME", "STATUS", "BEST JOB", "STARTED"], rows, empty)


list_by_default(app, list_sweeps)


@app.command()
def show(sweep: SweepId, as_json: AsJson = False) -> None:
    """Show a sweep's trials, and what it has found."""
    _report(client := connect(), client.sweep(sweep), as_json)


@app.command()
def watch(sweep: SweepId, as_json: AsJson = False) -> None:
    """Wait for a sweep to end. Exits as `tuneyard jobs watch` does."""
    found = _wait(server := known_server(), sweep)
    _report(server.client, found, as_json)
    raise exit_as(found)


@app.command()
def cancel(sweep: SweepId, as_json: AsJson = False) -> None:
    """End a sweep and its trials now."""
    _report(client := connect(), client.cancel_sweep(sweep), as_json)


@app.command()
def delete(sweep: SweepId, yes: Yes = False) -> None:
    """Delete a sweep that has ended, with its trials. Its best job stays."""
    found = (client := connect()).sweep(sweep)
    if not yes:
        typer.confirm(f"Delete the sweep of {found.name!r} and its trials for good?", abort=True, err=True)
    client.delete_sweep(found)
    echo(f"Deleted {found.id}.")
