"""The command's entry point. Commands import what they need when they run, so that `--help` is quick."""

import gc
import io
import os
import sys

import typer

from tuneyard.cli import connecting
from tuneyard.cli.commands import (
    chat,
    data,
    datasets,
    demo,
    endpoints,
    evaluations,
    export,
    jobs,
    login,
    models,
    notifications,
    server,
    sweeps,
    train,
    up,
    worker,
)
from tuneyard.cli.commands.doctor.command import doctor
from tuneyard.cli.output import echo_err
from tuneyard.cli.without_torch import hide_torch
from tuneyard.common.errors import TuneyardError

# Tracebacks are plain, since the pretty ones can print local variables, and those hold secrets.
app = typer.Typer(
    help="Fine-tune language models on your own GPUs.", no_args_is_help=True, pretty_exceptions_enable=False
)
for command in (train.train, sweeps.sweep, export.export, chat.chat, models.models, login.login, login.logout):
    app.command(rich_help_panel="Use")(command)
app.command("eval", rich_help_panel="Use")(evaluations.evaluate)
app.add_typer(jobs.app, name="jobs", rich_help_panel="Use")
app.add_typer(sweeps.app, name="sweeps", rich_help_panel="Use")
app.add_typer(evaluations.app, name="evaluations", rich_help_panel="Use")
app.add_typer(endpoints.app, name="endpoints", rich_help_panel="Use")
app.add_typer(datasets.app, name="datasets", rich_help_panel="Use")
app.add_typer(notifications.app, name="notifications", rich_help_panel="Use")
app.add_typer(data.app, name="data", rich_help_panel="Use")
for service in (up.up, demo.demo, server.server, worker.worker, doctor):
    app.command(rich_help_panel="Run")(service)


def main() -> None:
    hide_torch()
    # At Python's 700 objects between collections, a fifth of a command's start goes to collecting.
    gc.set_threshold(20_000)
    # Otherwise transformers warns that PyTorch was not found.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Otherwise the processes that we start would import from the user's folder, which may hold a `tuneyard` of its own.
    os.environ["PYTHONSAFEPATH"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe uses a code page that cannot encode most Unicode text. Escape it, as stderr does.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with connecting.started:
            app(prog_name="tuneyard")
    except TuneyardError as error:
        echo_err(f"Error: {error.message}")
        sys.exit(1)
    finally:
        # The interpreter would walk every object as it exits.
        gc.freeze()
