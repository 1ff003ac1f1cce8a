"""The socket to a host's process: a line of JSON for each request and each reply."""

import contextlib
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tuneyard.spec.interactive import Abandon, Drawn, Reply, Request, Serve


class Link:
    def __init__(self) -> None:
        # Not in the work folder, whose path may be longer than a socket's address can be.
        self._folder = tempfile.TemporaryDirectory()
        self.address = Path(self._folder.name, "host")
        self._listener = socket.create_server(str(self.address), family=socket.AF_UNIX)
        self._socket: socket.socket | None = None
        self._sending = threading.Lock()
        self._unanswered: set[str] = set()
        self._heard_at = time.monotonic()

    def accept(self) -> bool:
        """Waits for the process to have loaded its model. False if the link was closed first."""
        with contextlib.suppress(OSError):
            self._socket = self._listener.accept()[0]
        return self.is_connected

    @property
    def is_connected(self) -> bool:
        return self._socket is not None

    @property
    def silent_seconds(self) -> float:
        """How long the process has been silent while it loads or has a request to answer."""
        return time.monotonic() - self._heard_at if self._unanswered or not self.is_connected else 0

    def send(self, request: Request) -> None:
        assert self._socket is not None
        line = request.model_dump_json().encode() + b"\n"
        # A broken pipe is ignored: the process has died, and its exit gives a better reason.
        with self._sending, contextlib.suppress(OSError):
            if not isinstance(request.operation, Abandon | Serve):
                if not self._unanswered:
                    self._heard_at = time.monotonic()
                self._unanswered.add(request.id)
            self._socket.sendall(line)

    def replies(self) -> Iterator[Reply]:
        assert self._socket is not None
        with contextlib.suppress(OSError), self._socket.makefile("rb", buffering=2**20) as lines:
            while (line := lines.readline()).endswith(b"\n"):
                reply, self._heard_at = Reply.model_validate_json(line), time.monotonic()
                if not isinstance(reply.outcome, Drawn):
                    self._unanswered.discard(reply.id)
                yield reply

    def close(self) -> None:
        """The process exits when it sees this."""
        for end in filter(None, [self._socket, self._listener]):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self._folder.cleanup()
