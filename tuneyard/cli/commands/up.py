"""`tuneyard up`"""

from pathlib import Path
from typing import Annotated

import typer

from tuneyard.cli.commands.server import Host, Port
from tuneyard.cli.commands.worker import Devices, Models
from tuneyard.cli.embedded import Platform, embedded_platform

Home = Annotated[Path, typer.Option(envvar="TUNEYARD_HOME", help="The folder for the database, data and results.")]
DEFAULT_HOME = Path("~/.tuneyard")


def up(
    home: Home = DEFAULT_HOME,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    models: Models = None,
    devices: Devices = "auto",
) -> None:
    """Run everything on this machine, with no other server."""
    with embedded_platform(home, host, port, models, devices) as platform:
        announce(platform)
        print("Ctrl-C stops it. Running jobs save a checkpoint first, and go on at the next start.", flush=True)
        platform.processes.serve()


def announce(platform: Platform) -> None:
    print(f"Tuneyard is running at {platform.url}")
    from django.conf import settings

    if settings.PASSWORDS and (password := platform.credentials.get("password")):
        print(f"Sign in as {platform.credentials['username']} with the password {password} (until you change it).")
    print(f"The API key is in {platform.credentials_file}", flush=True)
