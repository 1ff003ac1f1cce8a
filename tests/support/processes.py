"""Starting real programs on free loopback ports, and waiting for them."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
IS_BARE = os.environ.get("TESTS_BARE") == "1"
"""Under `make test-bare`, whose PATH holds only what every machine has."""


def find_program(name):
    """Its path. Without it the test is skipped, or under CI failed."""
    folders = [
        ROOT / ".tools/bin",
        *ROOT.glob(".tools/*/bin"),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
    ]
    if path := shutil.which(name, path=os.pathsep.join([*map(str, [] if IS_BARE else folders), os.environ["PATH"]])):
        return path
    return missing(f"{name} is not installed; .ci/run shows where to get it")


def missing(message):
    return pytest.fail(message) if os.environ.get("CI") == "true" and not IS_BARE else pytest.skip(message)


def require_sandbox():
    """Bubblewrap is not enough: many containers forbid it the user namespaces that it needs."""
    from tuneyard.rewards.python.sandbox import _working_bwrap

    try:
        _working_bwrap(find_program("bwrap"))
    except OSError as error:
        missing(f"bwrap cannot make a sandbox here: {error}")


# Below the range that the kernel hands out, where any connection could take a port before its server has started.
_PORT_BLOCKS = range(11_000, 20_000, 300)


def _claim(port):
    with contextlib.suppress(OSError):
        return socket.create_server(("127.0.0.1", port))
    return None


@functools.cache
def _own_ports():
    """This process's block. It keeps the first port open, so that no other test process takes the same block."""
    held = next(filter(None, map(_claim, _PORT_BLOCKS)))
    first = held.getsockname()[1]
    return held, itertools.cycle(range(first + 1, first + _PORT_BLOCKS.step))


def free_ports(count):
    ports = []
    for port in itertools.islice(_own_ports()[1], _PORT_BLOCKS.step - 1):
        if probe := _claim(port):
            probe.close()
            ports.append(port)
        if len(ports) == count:
            return ports
    raise OSError("This process's ports are all in use.")


def wait_for(condition, what, seconds=180, poll_seconds=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(poll_seconds)
    return result


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clean_environment(**extra):
    """This process's environment, less anything that would point a server at a developer's own setup."""
    ours = ("TUNEYARD_", "DJANGO_", "DATABASE_URL", "REDIS_URL", "AWS_ACCESS", "AWS_SECRET", "WANDB_", "HF_HUB_OFFLINE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    # One thread is the quickest for the tiny model, and makes runs comparable bit for bit.
    return kept | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in extra.items()}


class Program:
    def __init__(self, command, log, environment=None, **options):
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                cwd=log.parent,
                **options,
            )

    def wait_until(self, condition, what):
        def checked():
            assert self.process.poll() is None, f"It exited while waiting for {what}:\n{self.log.read_text()[-4000:]}"
            return condition()

        return wait_for(checked, what)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def running(self, word):
        """The descendants with this word in their command."""
        return [process for process in self.descendants() if word in command_of(process)]

    def descendant(self, module):
        """The one that runs `python -m module`."""
        return next(iter(self.running(module)), None)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(120)

    def kill(self):
        descendants = self.descendants()
        self.process.kill()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def command_of(process):
    """Empty once it has ended, as any process may between being listed and being read."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
