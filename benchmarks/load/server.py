"""The server's own processes, as `tuneyard server` starts them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import services
from tests.support.processes import ROOT, Program, free_ports

WEB_APPLICATION_NAME = "web"
METRICS_TOKEN = "for-this-benchmark-and-nothing-else"


@dataclass(frozen=True)
class Web:
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def running(role: str, folder: Path, **environment: str) -> Iterator[Program]:
    command = [sys.executable, "-m", "tuneyard", "server", "--role", role]
    program = Program(command, folder / f"{role}.log", os.environ | {"PYTHONPATH": str(ROOT)} | environment)
    try:
        yield program
    finally:
        program.kill()


@contextmanager
def web(folder: Path, database: str = "") -> Iterator[Web]:
    [port], url = free_ports(1), os.environ["DATABASE_URL"]
    url = f"{url.rpartition('/')[0]}/{database}" if database else url
    settings = {"TUNEYARD_PORT": str(port), "TUNEYARD_METRICS_TOKEN": METRICS_TOKEN}
    with running("web", folder, DATABASE_URL=url, PGAPPNAME=WEB_APPLICATION_NAME, **settings) as program:
        program.wait_until(lambda: services.answers(f"http://127.0.0.1:{port}/sign-in"), "the web process")
        yield Web(port, psutil.Process(program.process.pid))
