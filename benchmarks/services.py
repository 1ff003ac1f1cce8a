"""PostgreSQL and Redis on loopback, in a temporary folder, with this process's Django set up on them."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import django

from tests.support import services
from tests.support.processes import clean_environment


@contextmanager
def database_and_broker(durable: bool = False) -> Iterator[Path]:
    """Yields the folder. With `durable`, each commit waits for the disk, as in production."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("Stopped."))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compose = services.compose_services(folder)
        database = compose["postgres"]["environment"]
        with (
            services.postgres(compose["postgres"], folder, durable) as postgres,
            services.redis({"command": ["redis-server", "--save", ""]}, folder) as redis,
        ):
            user = f"{database['POSTGRES_USER']}:{database['POSTGRES_PASSWORD']}"
            environment = clean_environment(
                DJANGO_SETTINGS_MODULE="tuneyard.platform.settings",
                DATABASE_URL=f"postgres://{user}@127.0.0.1:{postgres.port}/{database['POSTGRES_DB']}",
                REDIS_URL=f"redis://127.0.0.1:{redis.port}/0",
                TUNEYARD_FLEET_BROKER_URL=f"redis://127.0.0.1:{redis.port}/1",
                TUNEYARD_HOME=name,
                TUNEYARD_SECRET_KEY="for this benchmark, and for nothing else",
            )
            os.environ.clear()
            os.environ.update(environment)
            django.setup()
            from django.core.management import call_command

            call_command("migrate", verbosity=0)
            yield folder
