"""`tuneyard data`: look at a file with no server."""

import typer

app = typer.Typer(help="Check and convert data files, with no server.", no_args_is_help=True)
