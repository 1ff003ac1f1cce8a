"""`tuneyard server`: the web process, the server tasks and the scheduler."""

import os
import socket
import sys
import warnings
from enum import StrEnum
from importlib import import_module
from types import FrameType
from typing import Annotated

import typer

from tuneyard.cli.extras import require
from tuneyard.cli.processes import Child, ProcessGroup, stop_with_parent
from tuneyard.common.errors import UserError

Host = Annotated[str, typer.Option(envvar="TUNEYARD_HOST", help="The address to listen on.")]
Port = Annotated[int, typer.Option(envvar="TUNEYARD_PORT", min=1, max=65535, help="The port to listen on.")]

_PORTS_TRIED = 20


class Role(StrEnum):
    MIGRATE = "migrate"
    WEB = "web"
    TASKS = "tasks"
    SCHEDULER = "scheduler"


def server(
    role: Annotated[Role | None, typer.Option(help="Run only this part. Default: migrate, then the others.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
) -> None:
    """Run the production server. Its settings come from the environment."""
    require("server")
    stop_with_parent()
    set_up_django()
    if role in (None, Role.MIGRATE):
        migrate(os.environ.get("TUNEYARD_ADMIN_PASSWORD"))
    match role:
        case None:
            require_free_port(host, port)
            with ProcessGroup() as processes:
                processes.start(*server_children(host, port))
                processes.serve()
        case Role.WEB:
            _serve_web(host, port)
        case Role.TASKS:
            _run_tasks()
        case Role.SCHEDULER:
            from tuneyard.jobs.scheduling.loop import run_forever

            run_forever()


def set_up_django() -> None:
    import django

    from tuneyard.platform import settings

    if len(settings.SECRET_KEY) < 32:
        raise UserError("Set TUNEYARD_SECRET_KEY to at least 32 random characters, as `openssl rand -hex 32` gives.")
    settings.HOME.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ["DJANGO_SETTINGS_MODULE"] = settings.__name__
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    django.setup()


def migrate(admin_password: str | None) -> bool:
    """True when this created the admin."""
    from django.db import OperationalError, connections

    from tuneyard.jobs.bootstrap import bootstrap

    try:
        return bootstrap(admin_password)
    except OperationalError as error:
        raise UserError(f"The database did not answer: {error}. Check DATABASE_URL.") from error
    finally:
        connections.close_all()


def require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def free_port_from(first: int) -> int:
    for port in range(first, min(first + _PORTS_TRIED, 2**16)):
        try:
            require_free_port("127.0.0.1", port)
        except UserError:
            continue
        return port
    return first


def server_children(host: str, port: int) -> list[Child]:
    address = ["--host", host, "--port", str(port)]
    return [
        Child(role, ["server", "--role", role, *address], dict(os.environ))
        for role in (Role.WEB, Role.TASKS, Role.SCHEDULER)
    ]


def _serve_web(host: str, port: int) -> None:
    import uvicorn
    from django.conf import settings

    from tuneyard.jobs.attempts import leases
    from tuneyard.platform.web.garbage import shorten_collections
    from tuneyard.platform.web.streaming import shutting_down

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            shutting_down.set()
            super().handle_exit(sig, frame)

    config = uvicorn.Config(
        "tuneyard.platform.asgi:application",
        host=host,
        port=port,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=2,
        timeout_keep_alive=30,
        # Without this, a request for a static file can inherit a closed executor from the one before it, and fail.
        reset_contextvars=True,
        forwarded_allow_ips=settings.TRUSTED_PROXIES,
        callback_notify=leases.tick,
        timeout_notify=int(settings.HEARTBEAT_SECONDS),
    )
    # A thread waits this long after each query while another renders a page. At Python's 5 ms, reports fall behind.
    sys.setswitchinterval(0.002)
    config.load()
    import_module(settings.ROOT_URLCONF)
    shorten_collections()
    Server(config).run()


def _run_tasks() -> None:
    from celery.exceptions import SecurityWarning

    from tuneyard.data.tokens import import_writers
    from tuneyard.platform.celery import LARGE_PROCESSES, SMALL_PROCESSES, app
    from tuneyard.platform.web.garbage import shorten_collections

    # Before the pool forks, so that no job's validation waits for these imports.
    import_writers()
    shorten_collections()
    # Django's system checks would import every view, which no task needs.
    os.environ["CELERY_SKIP_CHECKS"] = "1"
    # Celery warns about root because of pickled messages, and we accept only JSON.
    warnings.simplefilter("ignore", SecurityWarning)
    # It also announces its shutdown on standard output, whatever the log level. Logs go to standard error.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    concurrency = str(LARGE_PROCESSES + SMALL_PROCESSES)
    alone = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    app.start(["--quiet", "worker", "--concurrency", concurrency, "--loglevel", "WARNING", *alone])
