"""The command's entry point. Commands import what they need when they run, so that `--help` is quick."""

import sys

import typer

from tuneyard.cli import data
from tuneyard.spec.errors import TuneyardError

app = typer.Typer(help="Fine-tune language models on your own GPUs.", no_args_is_help=True)
app.add_typer(data.app, name="data")


def main() -> None:
    try:
        app()
    except TuneyardError as error:
        sys.exit(f"Error: {error.message}")
