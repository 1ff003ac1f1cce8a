"""The command's entry point. Commands import what they need when they run, so that `--help` is quick."""

import sys

import typer

from tuneyard.cli import data, demo, server, up, worker
from tuneyard.spec.errors import TuneyardError

# Tracebacks are plain, since the pretty ones can print local variables, and those hold secrets.
app = typer.Typer(
    help="Fine-tune language models on your own GPUs.", no_args_is_help=True, pretty_exceptions_enable=False
)
app.command()(up.up)
app.command()(demo.demo)
app.command()(server.server)
app.command()(worker.worker)
app.add_typer(data.app, name="data")


def main() -> None:
    # Only the trainer needs torch. Where it is installed, loading a tokenizer would import it: seconds, for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        app()
    except TuneyardError as error:
        sys.exit(f"Error: {error.message}")
