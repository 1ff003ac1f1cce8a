"""`tuneyard notifications`"""

import sys
from typing import Annotated

import typer

from tuneyard.cli.connecting import connect
from tuneyard.cli.output import AsJson, echo, echo_json, list_by_default, table
from tuneyard.common.errors import UserError

app = typer.Typer(help="Email about your jobs, and channels in Slack or Teams. With no command, shows your email.")

Events = Annotated[list[str], typer.Argument(help="Such as job.failed, or none.")]


@app.command()
def show(as_json: AsJson = False) -> None:
    """Show which emails you get."""
    found = connect().notifications()
    if as_json:
        return echo_json(found)
    if not found.available:
        return echo("This server sends no email. Ask its operator to set TUNEYARD_SMTP_URL.")
    if not found.email:
        return echo("You get no email, since your account has no address. Add one on your account page.")
    echo(f"Email to {found.email}: {', '.join(found.events) or 'none'}")
    return echo(f"The last one was not sent. {found.last_error}") if found.last_error else None


list_by_default(app, show)


@app.command()
def email(events: Events) -> None:
    """Choose the events of your own jobs that you get an email for."""
    connect().set_notifications([] if events == ["none"] else events)
    show()


@app.command()
def channels(as_json: AsJson = False) -> None:
    """List the team's channels and other webhooks. For its owners."""
    found = connect().webhooks()
    if as_json:
        return echo_json(found)
    rows = ((item.id, item.name, item.format, ", ".join(item.events)) for item in found)
    return table(["ID", "NAME", "FORMAT", "EVENTS"], rows, "There are none. Add one with `tuneyard notifications add`.")


@app.command()
def add(
    format: Annotated[str, typer.Argument(help="slack or teams.")],
    name: Annotated[str | None, typer.Option(help="Default: the URL's host.")] = None,
    event: Annotated[list[str] | None, typer.Option(help="Default: when a job ends or cannot start.")] = None,
) -> None:
    """Post the team's jobs to a channel, and send it a test. Its URL is asked for, or read from standard input."""
    if format not in ("slack", "teams"):
        raise UserError("Say slack or teams. The URL is asked for next, since it is a secret.")
    client = connect()
    url = typer.prompt("The channel's URL", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    added = client.create_webhook(url.strip(), format=format, name=name, events=event)
    client.test_webhook(added)
    echo(f"Added {added.id}. A test is on its way, and Team → Webhooks shows whether it arrived.")


@app.command()
def remove(channel: Annotated[str, typer.Argument(help="Its id.")]) -> None:
    """Delete a channel or another webhook."""
    connect().delete_webhook(channel)
    echo(f"Deleted {channel}.")
