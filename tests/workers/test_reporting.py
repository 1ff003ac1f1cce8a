"""The reporter and the shipper, against a server on loopback that answers as each test tells it to."""

import json
import threading

import pytest

from tests.support.http_server import serving
from tests.support.processes import wait_for
from tuneyard.client.worker import AttemptClient
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.reporter import Reporter
from tuneyard.workers.shipper import Shipper
from tuneyard.workers.transfers import Transfers


class Server:
    def __init__(self):
        self.status, self.refusals, self.messages, self.committed = 200, 0, [], []
        self.commits_to_refuse = 0
        self.store_is_open, self.store_was_asked = threading.Event(), threading.Event()

    def __call__(self, method, path, headers, body):
        if self.status == "proxy":
            self.refusals += 1
            return 200, {"Content-Type": "text/html"}, b"<h1>Back soon</h1>"
        if self.status != 200:
            self.refusals += 1
            code = "attempt_stale" if self.status == 409 else "unavailable"
            return self.status, {}, json.dumps({"error": {"code": code, "message": "No."}}).encode()
        if method == "PUT":
            self.store_was_asked.set()
            self.store_is_open.wait(60)
            return 200, {"ETag": "etag"}, b""
        sent = json.loads(body)
        self.messages += [event["body"]["message"] for event in sent.get("events", [])]
        if "manifest" in sent and self.commits_to_refuse:
            self.commits_to_refuse -= 1
            return 409, {}, b'{"error": {"code": "conflict", "message": "No."}}'
        self.committed += [sent["manifest"]["step"]] if "manifest" in sent else []
        return (
            200,
            {"Content-Type": "application/json"},
            json.dumps({"upload_id": "upload", "part_size": 100, "url": "/part"}).encode(),
        )


@pytest.fixture
def server():
    server = Server()
    with serving(server) as port:
        server.client = AttemptClient(f"http://127.0.0.1:{port}", "token")
        server.reporter = Reporter(server.client, 0.05, ["s3cret"])
        yield server
        server.reporter.stale.set()


@pytest.mark.parametrize("outage", [503, "proxy"])
def test_events_wait_out_an_outage_in_order_and_without_secrets(server, outage):
    server.status = outage
    server.reporter.warn("one")
    server.reporter.warn("the key is s3cret")
    wait_for(lambda: server.refusals > 2, "some refusals")
    assert not server.reporter.flush(0)

    server.status = 200

    assert server.reporter.flush(60)
    assert server.messages == ["one", "the key is [hidden]"]


def test_only_an_explicit_answer_makes_an_attempt_stale(server):
    server.status = 404
    wait_for(lambda: server.refusals > 2, "some refusals")
    assert not server.reporter.stale.is_set()

    server.status = 409

    assert server.reporter.stale.wait(60)


def test_behind_a_slow_store_the_newest_checkpoint_wins_and_the_disk_does_not_fill(server, tmp_path):
    folder = WorkFolder(tmp_path)
    shipper = Shipper(folder, server.client, Transfers(server.client, server.reporter.warn), server.reporter)
    for step in (1, 2, 3, 4):
        folder.checkpoint(step).mkdir(parents=True)
        (folder.checkpoint(step) / "weights").write_bytes(b"w")
        shipper.offer(step)
        assert server.store_was_asked.wait(60)
    assert sorted(path.name for path in folder.checkpoints.iterdir()) == ["checkpoint-1", "checkpoint-4"]

    server.store_is_open.set()
    shipper.drain()

    assert server.committed == [1, 4]
    assert not list(folder.checkpoints.iterdir())


def test_a_checkpoint_that_was_refused_is_kept_for_a_last_try(server, tmp_path):
    folder = WorkFolder(tmp_path)
    folder.checkpoint(1).mkdir(parents=True)
    (folder.checkpoint(1) / "weights").write_bytes(b"w")
    server.store_is_open.set()
    server.commits_to_refuse = 1
    shipper = Shipper(folder, server.client, Transfers(server.client, server.reporter.warn), server.reporter)

    shipper.offer(1)
    shipper.drain()

    assert server.committed == [1]
