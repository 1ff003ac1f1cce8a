"""Webhook receivers on loopback, and sending to them by hand."""

import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.support.http_server import serving
from tests.support.processes import wait_for


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes


class Receiver:
    """Gives its `answers` in turn, each a status or a status and headers, and then 204."""

    def __init__(self, *answers):
        self.answers, self.received = list(answers), []

    def __call__(self, method, path, headers, body):
        self.received.append(Received(path, dict(headers), body))
        answer = self.answers.pop(0) if self.answers else 204
        return (*answer, b"") if isinstance(answer, tuple) else (answer, {}, b"")


def dispatch(now=None, dispatcher=None):
    """Until nothing more is due."""
    from django.utils import timezone

    from tuneyard.jobs.webhooks.dispatcher import Dispatcher

    now, dispatcher = now or timezone.now(), dispatcher or Dispatcher()
    wait_for(lambda: dispatcher.step(now) or not dispatcher.busy_webhooks, "the deliveries")


@contextmanager
def receiving(*answers):
    receiver = Receiver(*answers)
    with serving(receiver) as port:
        receiver.port, receiver.url = port, f"http://127.0.0.1:{port}"
        yield receiver


@contextmanager
def misbehaving(start=b"", repeated=b"", pause_seconds=0.0, tls=None):
    """Yields the port of a receiver that answers `start`, and then `repeated` for as long as it is listened to."""
    closed = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), tls.wrap_socket(self.request, server_side=True) if tls else self.request as peer:
                peer.recv(2**16)
                peer.sendall(start)
                while not closed.wait(pause_seconds if repeated else None):
                    peer.sendall(repeated)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            closed.set()
            server.shutdown()
