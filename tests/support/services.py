"""PostgreSQL, Redis and SeaweedFS, started from the commands and settings in docker-compose.yml."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.processes import ROOT, Program, clean_environment, find_program, free_ports, listens

# One for all, since making a client takes longer than asking.
_PROBE = httpx.Client(trust_env=False, headers={"Connection": "close"})


def compose_config(env_file):
    command = [find_program("docker-compose"), "--file", ROOT / "docker-compose.yml", "--env-file", env_file]
    command += ["--profile", "cpu", "config", "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment())


def compose_services(folder):
    """As Compose resolves them, with secrets from `make .env`."""
    subprocess.run(["make", "--file", ROOT / "Makefile", ".env"], cwd=folder, check=True, capture_output=True)
    resolved = compose_config(folder / ".env")
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]


class Service:
    """A program on a port, which can be started again after a kill."""

    def __init__(self, name, port, is_ready, *arguments, **options):
        self.name, self.port = name, port
        self._is_ready, self._arguments, self._options = is_ready, arguments, options

    def start(self):
        self.program = Program(*self._arguments, **self._options)
        self.program.wait_until(self._is_ready, self.name)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.program.kill()


@contextmanager
def postgres(service, logs, durable=False):
    initdb, settings, [port] = Path(find_program("initdb")), service["environment"], free_ports(1)
    # PostgreSQL refuses to run as root, and no other user may enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="tuneyard-postgres-") as folder:
        data, password = Path(folder, "data"), Path(folder, "password")
        password.write_text(settings["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(folder, user)
        run = {"user": user, "cwd": folder, "check": True, "capture_output": True}
        access = ["--username", settings["POSTGRES_USER"], "--pwfile", password, "--auth", "scram-sha-256"]
        subprocess.run([initdb, data, "--no-sync", "--encoding", "UTF8", "--locale", "C", *access], **run)
        server = initdb.resolve().with_name("postgres")
        create = f"CREATE DATABASE {settings['POSTGRES_DB']}".encode()
        subprocess.run([server, "--single", "-D", data, "postgres"], input=create, **run)
        command = [server, "-D", data, "-h", "127.0.0.1", "-p", port, "-k", folder, *([] if durable else ["-F"])]
        probe = [server.with_name("pg_isready"), "--quiet", "--host", "127.0.0.1", "--port", str(port)]
        probe += ["--username", settings["POSTGRES_USER"]]

        def is_ready():
            return subprocess.run(probe).returncode == 0

        with Service("PostgreSQL", port, is_ready, command, logs / "postgres.log", user=user) as running:
            yield running


def plain_postgres(logs):
    """Without docker-compose.yml. Its user, password and database are all `tests`."""
    names = ["POSTGRES_USER", "POSTGRES_PASSWORD", "POSTGRES_DB"]
    return postgres({"environment": dict.fromkeys(names, "tests")}, logs)


def redis(service, logs):
    [port] = free_ports(1)
    command = [find_program("redis-server"), *service["command"][1:], "--bind", "127.0.0.1", "--port", port]
    return Service("Redis", port, lambda: listens(port), command, logs / f"redis-{port}.log")


@contextmanager
def seaweedfs(service, logs, volume_mib=64):
    """Its port is the one for S3."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(prefix="tuneyard-weed-") as folder:
        # Of a flag that is given twice, the later one counts.
        here = [f"-dir={folder}", "-s3.ip.bind=127.0.0.1", *(f"-{name}={port}" for name, port in ports.items())]
        here += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")]
        here += [f"-master.volumeSizeLimitMB={volume_mib}", "-volume.max=100"]
        command = [find_program("weed"), *service["command"], *here]
        log, environment = logs / f"seaweedfs-{secrets.token_hex(2)}.log", os.environ | service["environment"]
        health = service["healthcheck"]["test"][-1].replace("8333", str(ports["s3.port"]))
        try:
            with Service("SeaweedFS", ports["s3.port"], lambda: answers(health), command, log, environment) as running:
                running.grpc_port = ports["s3.port.grpc"]
                yield running
        finally:
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def answers(url):
    try:
        return _PROBE.get(url).is_success
    except httpx.TransportError:
        return False
