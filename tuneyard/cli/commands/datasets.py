"""`tuneyard datasets`"""

import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuneyard.cli.commands import teachers
from tuneyard.cli.commands.teachers import DatasetId
from tuneyard.cli.connecting import connect
from tuneyard.cli.output import AsJson, Limit, Yes, echo, echo_dataset, echo_json, list_by_default, moment, table
from tuneyard.cli.read_options import with_read_flags
from tuneyard.common.errors import UserError

if TYPE_CHECKING:
    from tuneyard.spec.dataset import ReadOptions

app = typer.Typer(help="The team's datasets. With no command, lists them.")


@app.command("list")
def list_datasets(limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the datasets, newest first."""
    found = list(islice(connect().datasets(), limit))
    if as_json:
        return echo_json(found)
    rows = ((item.id, item.name, item.status, item.valid, item.region, moment(item.created_at)) for item in found)
    empty = "There are no datasets yet. Add one with `tuneyard datasets upload FILE`."
    return table(["ID", "NAME", "STATUS", "ROWS", "REGION", "ADDED"], rows, empty)


list_by_default(app, list_datasets)


@app.command()
def show(dataset: DatasetId, as_json: AsJson = False) -> None:
    """Show a dataset and its problems."""
    echo_dataset(connect().dataset(dataset), as_json)


@app.command()
@with_read_flags
def upload(
    file: Annotated[Path, typer.Argument(help="JSONL, JSON, CSV, Parquet, Arrow, xlsx, text, or a zip.")],
    options: "ReadOptions",
    name: Annotated[str | None, typer.Option(help="Default: the file's name.")] = None,
    storage: Annotated[str | None, typer.Option(help="An id or a name. Default: the team's first.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Go on with the good rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload a file, unless the team has it, and check it. Exits with 1 if it cannot be trained on."""
    found = connect().upload(file, name=name, storage=storage, options=options, skip_bad_rows=skip_bad_rows)
    echo_dataset(found, as_json)
    raise typer.Exit(found.status != "ready")


@app.command("import")
@with_read_flags
def import_dataset(
    url: Annotated[str, typer.Argument(help="s3://BUCKET/KEY, or an https address. Give - to pipe a signed one in.")],
    options: "ReadOptions",
    name: Annotated[str | None, typer.Option(help="Default: the file's name.")] = None,
    storage: Annotated[str | None, typer.Option(help="Default: that bucket's, or the team's first.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Go on with the good rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Have the server fetch a file or a folder, and check it. Exits with 1 if it cannot be trained on."""
    url = sys.stdin.readline() if url == "-" else url
    found = connect().import_dataset(url, name=name, storage=storage, options=options, skip_bad_rows=skip_bad_rows)
    echo_dataset(found, as_json)
    raise typer.Exit(found.status != "ready")


@app.command()
def refresh(dataset: DatasetId, as_json: AsJson = False) -> None:
    """Fetch a Hugging Face dataset again, as a new dataset. Exits with 1 if it cannot be trained on."""
    found = connect().refresh_dataset(dataset)
    echo_dataset(found, as_json)
    raise typer.Exit(found.status != "ready")


for command in (teachers.generate, teachers.watch, teachers.stop, teachers.resume):
    app.command()(command)


@app.command()
def download(
    dataset: DatasetId,
    file: Annotated[Path, typer.Argument(help="Where to save it.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that is there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a dataset's file, as it was uploaded or as its teacher wrote it."""
    if file.expanduser().is_file() and not overwrite:
        raise UserError(f"{file} exists. Name another file, or give --overwrite.")
    saved = connect().download_dataset(dataset, file)
    return echo_json({"file": saved.absolute()}) if as_json else echo(f"Saved to {saved}")


@app.command()
def delete(dataset: DatasetId, yes: Yes = False) -> None:
    """Delete a dataset, and free its storage."""
    client = connect()
    found = client.dataset(dataset)
    if not yes:
        typer.confirm(f"Delete {found.name!r} for good?", abort=True, err=True)
    client.delete_dataset(found)
    echo(f"Deleted {found.id}.")
