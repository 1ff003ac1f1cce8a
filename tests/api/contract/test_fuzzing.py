"""FUZZ_SEED and FUZZ_EFFORT give other and more requests, and FUZZ_ONLY picks operations by a part of their name."""

import subprocess
import sys
from urllib.parse import quote

import psycopg
import pytest

from tests.api.contract.cases import awkward_variants
from tests.api.contract.confinement import pinned
from tests.support import services
from tests.support.processes import ROOT, clean_environment, find_program, require_sandbox

ORIGIN = "http://127.0.0.1:1234"


def without_network(*command):
    """In a network of its own, which has only loopback. That holds native code and child processes too."""
    require_sandbox()
    return [find_program("bwrap"), "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/", *command]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_gets_a_server_error_or_a_reply_that_the_schema_does_not_describe(tiny_model, tmp_path):
    with services.plain_postgres(tmp_path) as postgres:
        with psycopg.connect(f"postgres://tests:tests@127.0.0.1:{postgres.port}/tests") as database:
            [sockets] = database.execute("SHOW unix_socket_directories").fetchone()
        environment = clean_environment(
            DATABASE_URL=f"postgres://tests:tests@{quote(sockets, safe='')}:{postgres.port}/tests",
            TUNEYARD_HOME=tmp_path,
            TUNEYARD_SECRET_KEY="a key for tests, and for nothing else at all",
            TUNEYARD_ALLOWED_HOSTS="testserver",
            TUNEYARD_CHAT_WAIT_SECONDS=0,
            TUNEYARD_LEASE_SECONDS=3600,
            TUNEYARD_HEARTBEAT_SECONDS=3600,
            HF_HOME=tmp_path / "hf",
            HF_HUB_DISABLE_XET=1,
            HYPOTHESIS_STORAGE_DIRECTORY=tmp_path / "hypothesis",
            PYTHONHASHSEED=0,
        )
        environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        command = without_network(sys.executable, "-m", "tests.api.contract.fuzz", tiny_model)

        assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0, "The faults are in stderr."


def test_every_address_in_a_request_is_pinned():
    body = {"s3": {"bucket": "b", "worker_endpoint": "https://store.test:9/x"}, "hooks": [{"url": "@hook.test\0"}]}

    assert pinned(body, ORIGIN) == {
        "s3": {"bucket": "b", "worker_endpoint": f"{ORIGIN}/x", "endpoint": f"{ORIGIN}/"},
        "hooks": [{"url": f"{ORIGIN}/@hook.test\0"}],
    }


def test_a_confined_process_reaches_only_its_own_listener():
    code = """
import contextlib, socket
from tests.api.contract.confinement import confine
ours, other = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
refused = confine([ours.getsockname()[1]])
for address in (ours.getsockname(), other.getsockname(), ("localhost", ours.getsockname()[1])):
    with contextlib.suppress(PermissionError):
        socket.create_connection(address)
print(*(attempt.split()[0] for attempt in refused))
"""

    output = subprocess.check_output(without_network(sys.executable, "-c", code), cwd=ROOT, text=True)

    assert output.split() == ["socket.connect", "socket.getaddrinfo"]


def test_each_place_in_a_body_gets_the_awkward_values_once():
    body, seen = {"tags": ["a", "b"], "training": {"seed": 1}}, set()

    variants = list(awkward_variants(body, seen))

    assert body | {"tags": ["a\0b", "b"]} in variants
    assert body | {"training": {"seed": 2**63}} in variants
    assert not list(awkward_variants(body, seen))
