"""`tuneyard worker`"""

import os
import signal
import socket
from pathlib import Path
from typing import Annotated

import typer

from tuneyard.cli.extras import require
from tuneyard.cli.processes import stop_with_parent
from tuneyard.common.errors import UserError
from tuneyard.common.logs import configure_logging

STOP_SECONDS = 600

Devices = Annotated[
    str,
    typer.Option(
        envvar="TUNEYARD_DEVICES",
        help="auto (the GPUs or NPUs, else the CPU), gpu, GPU numbers such as 0,1, cpu, or cpu:N for N jobs at once.",
    ),
]
Models = Annotated[
    Path | None,
    typer.Option(
        envvar="TUNEYARD_MODELS",
        exists=True,
        file_okay=False,
        resolve_path=True,
        help="A folder whose subfolders are models, each offered under its folder's name.",
    ),
]


def worker(
    server: Annotated[str, typer.Option(envvar="TUNEYARD_URL", help="The server's address.")],
    region: Annotated[str | None, typer.Option(envvar="TUNEYARD_REGION", help="Default: the only one.")] = None,
    name: Annotated[
        str | None,
        typer.Option(envvar="TUNEYARD_WORKER_NAME", help="Default: the host name, or with --slurm USER@CLUSTER."),
    ] = None,
    devices: Devices = "auto",
    models: Models = None,
    home: Annotated[Path, typer.Option(envvar="TUNEYARD_WORKER_HOME", help="Where work folders go.")] = Path(
        "~/.tuneyard-worker"
    ),
    stop_seconds: Annotated[
        float, typer.Option(envvar="TUNEYARD_STOP_SECONDS", min=0, help="How long a stop waits for checkpoints.")
    ] = STOP_SECONDS,
    network: Annotated[
        str | None,
        typer.Option(envvar="TUNEYARD_NETWORK", help="Workers that give the same name can train one job together."),
    ] = None,
    interface: Annotated[
        str | None,
        typer.Option(envvar="TUNEYARD_INTERFACE", help="This machine's interface on that network, such as ib0."),
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", envvar="TUNEYARD_SLURM", help="On a login node: run each job with sbatch.")
    ] = False,
    slurm_settings: Annotated[
        Path | None, typer.Option(envvar="TUNEYARD_SLURM_SETTINGS", help="Default: slurm.yaml in the worker's home.")
    ] = None,
) -> None:
    """Run jobs on this machine, or on its Slurm cluster. Its token comes from TUNEYARD_WORKER_TOKEN."""
    require("worker")
    from tuneyard.workers.launchers.slurm.checks import check
    from tuneyard.workers.launchers.slurm.cluster import Cluster
    from tuneyard.workers.launchers.slurm.settings import read_settings
    from tuneyard.workers.machine.devices import find_devices
    from tuneyard.workers.machine.links import address_of
    from tuneyard.workers.worker import Worker, WorkerConfig

    # Not a flag, since every user of a machine can read a command line.
    if not (token := os.environ.get("TUNEYARD_WORKER_TOKEN")):
        raise UserError("Set TUNEYARD_WORKER_TOKEN. A site admin makes one on the Fleet page.")
    configure_logging()
    home, cluster = home.expanduser().resolve(), None
    if (network or interface) and (slurm or slurm_settings):
        raise UserError("--network and --interface have no use with --slurm. Give nodes and interface in its settings.")
    if bool(network) != bool(interface):
        raise UserError(
            "Give --network and --interface together: a name for the fast network, and this machine's side."
        )
    if interface:
        address_of(interface)
    if slurm or slurm_settings:
        if devices != "auto":
            raise UserError("--devices has no use with --slurm. List the cluster's GPUs under gpus in its settings.")
        cluster = Cluster(read_settings((slurm_settings or home / "slurm.yaml").expanduser()), home)
        name_on_cluster = check(cluster)
        name, models = name or name_on_cluster, models or cluster.settings.models
        os.environ.update(cluster.hub_environment)
    config = WorkerConfig(
        server_url=server,
        token=token,
        name=name or socket.gethostname(),
        region=region,
        home=home,
        models=models,
        broker_url=os.environ.get("TUNEYARD_FLEET_BROKER_URL"),
        stop_seconds=stop_seconds,
        network=network,
        interface=interface,
    )
    running = Worker(config, cluster or find_devices(devices))

    def request_stop(number: int, frame: object) -> None:
        running.stop_requests += 1

    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    stop_with_parent()
    running.run()
