"""`tuneyard endpoints`"""

from typing import TYPE_CHECKING, Annotated

import typer

from tuneyard.cli.connecting import connect
from tuneyard.cli.output import AsJson, Yes, echo, echo_json, list_by_default, moment, table

if TYPE_CHECKING:
    from tuneyard.client import Client, Endpoint

app = typer.Typer(help="Stable names for results, to call under /v1. With no command, lists them.")
Name = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name.")]
Model = Annotated[str, typer.Argument(metavar="JOB|CHECKPOINT", help="The id of the weights to serve.")]
_WARM = "Keep the model loaded on a device that no job can take. It is charged while idle too."


def _report(client: "Client", endpoint: "Endpoint", as_json: bool) -> None:
    if as_json:
        return echo_json(endpoint)
    rows = (
        (
            item.version,
            item.model + " (deleted)" * item.is_deleted,
            (item.verdict or "").replace("_", " "),
            f"undid {item.undoes}" if item.undoes else "switched" if item.version > 1 else "created",
            item.changed_by,
            moment(item.created_at),
        )
        for item in endpoint.history
    )
    echo(f"{endpoint.name} serves {endpoint.history[0].description}, at {client.url}/v1")
    echo(f"Its model is {endpoint.status}{', and is kept warm' * endpoint.keep_warm}. {endpoint.waiting_reason or ''}")
    return table(["VERSION", "MODEL", "VERDICT", "CHANGE", "BY", "WHEN"], rows, "")


@app.command("list")
def list_endpoints(as_json: AsJson = False) -> None:
    """List the endpoints."""
    found = list(connect().endpoints())
    if as_json:
        return echo_json(found)
    rows = ((item.name, item.version, item.model, item.status, moment(item.history[0].created_at)) for item in found)
    empty = "There are no endpoints yet. Make one with `tuneyard endpoints create NAME JOB`."
    return table(["NAME", "VERSION", "MODEL", "STATUS", "CHANGED"], rows, empty)


list_by_default(app, list_endpoints)


@app.command()
def create(
    name: Name,
    model: Model,
    keep_warm: Annotated[bool, typer.Option("--keep-warm", help=_WARM)] = False,
    as_json: AsJson = False,
) -> None:
    """Give a result or a checkpoint a name."""
    _report(client := connect(), client.create_endpoint(name, model, keep_warm=keep_warm), as_json)


@app.command()
def show(name: Name, as_json: AsJson = False) -> None:
    """Show what an endpoint serves, and its history."""
    _report(client := connect(), client.endpoint(name), as_json)


@app.command()
def switch(name: Name, model: Model, as_json: AsJson = False) -> None:
    """Serve other weights under the name."""
    _report(client := connect(), client.update_endpoint(name, model), as_json)


@app.command("keep-warm", help=_WARM)
def set_keep_warm(
    name: Name, off: Annotated[bool, typer.Option("--off", help="Stop doing so.")] = False, as_json: AsJson = False
) -> None:
    _report(client := connect(), client.update_endpoint(name, keep_warm=not off), as_json)


@app.command()
def rollback(name: Name, as_json: AsJson = False) -> None:
    """Undo the last switch."""
    _report(client := connect(), client.roll_back_endpoint(name), as_json)


@app.command()
def delete(name: Name, yes: Yes = False) -> None:
    """Delete the name and its history. The weights stay."""
    found = (client := connect()).endpoint(name)
    if not yes:
        typer.confirm(f"Delete {found.name}? Whatever calls it stops working.", abort=True, err=True)
    client.delete_endpoint(found)
    echo(f"Deleted {found.name}.")
