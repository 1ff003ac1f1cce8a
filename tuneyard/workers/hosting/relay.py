"""Carries operations to a host's process and their outcomes back. The server decides what is done, and when."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tuneyard.client.connection import Connection
from tuneyard.client.relay import RelayClient
from tuneyard.common.errors import TuneyardError
from tuneyard.spec.events import Ended, Failure
from tuneyard.spec.interactive import Abandon, Close, Done, Drawn, Refused, Reply, Request, Sample, Serve
from tuneyard.spec.relay import Answer, Errand, Errands, Poll
from tuneyard.spec.worker import Finish
from tuneyard.workers.hosting.folders import Folders
from tuneyard.workers.hosting.link import Link
from tuneyard.workers.hosting.outbox import Outbox
from tuneyard.workers.launchers.base import Trainer
from tuneyard.workers.supervisor.transfers import Transfers

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_LOAD_SECONDS = 3600
# When the host stops, we wait this long for open samples, and as long again for its process to exit.
_GRACE_SECONDS = 3
# After the process dies, we wait this long to upload its saves, which may be all that is left of a run.
_LAST_UPLOAD_SECONDS = 60
_PARALLEL_DOWNLOADS, _PARALLEL_UPLOADS = 4, 4


class Relay:
    """For a `with` block in which the process runs. It ends that process when the host is to stop, or has hung."""

    def __init__(
        self, trainer: Trainer, server: Connection, transfers: Transfers, on_ready: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._on_ready = on_ready
        self._server = RelayClient(server)
        self._link = Link()
        self.address = self._link.address
        self._outbox = Outbox(self._server)
        self._folders = Folders(trainer.folder.root, transfers)
        self._downloads, self._uploads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS), ThreadPoolExecutor(_PARALLEL_UPLOADS)

        self._changed = threading.Condition()
        self._open: dict[str, Errand] = {}
        self._downloading: set[str] = set()
        self._uploading: set[str] = set()
        self._unwanted: set[str] = set()
        self._runs: set[str] = set()

        self._stall_seconds: float = _LOAD_SECONDS
        self._stopping = self._has_stopped = False
        self._failure: Failure | None = None
        self._over = threading.Event()

    def __enter__(self) -> Self:
        for work in (self._serve, self._watch, self._outbox.send_forever):
            self._start(work)
        return self

    def __exit__(self, *error: object) -> None:
        self._over.set()
        self._link.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._uploading, _LAST_UPLOAD_SECONDS)
        self._outbox.flush(_LAST_UPLOAD_SECONDS)

    def finish(self, ended: Ended) -> Finish:
        if self._has_stopped or (ended.outcome == "stopped" and not self._link.is_connected):
            return Finish(outcome="stopped", reason="idle" if self._has_stopped and not self._stopping else None)
        unasked = Failure(code="trainer_died", message="Its process ended without being asked to.", retry=True)
        return Finish(outcome="failed", failure=self._failure or ended.failure or unasked)

    def _start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._guarded, args=[work], name=work.__name__, daemon=True).start()

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        """Fails the host if a thread raises. Otherwise callers would wait forever for that thread's work."""
        try:
            work(*arguments)
        except Exception as error:
            message = f"Its supervisor failed with {type(error).__name__}: {error}"
            self._fail(Failure(code="internal", message=message, traceback=traceback.format_exc(), retry=True))

    def _fail(self, failure: Failure) -> None:
        if not self._over.is_set():
            logger.warning("Ending the host. %s", failure.message)
            self._failure = self._failure or failure
            self._trainer.kill()

    def _watch(self) -> None:
        while not self._over.wait(_WATCH_SECONDS):
            if not self._stopping and self._link.is_connected and self._trainer.folder.stop_request.exists():
                self._stopping = True
                self._outbox.report_stopping()
            if self._link.silent_seconds > self._stall_seconds:
                if self._link.is_connected:
                    cause = f"Its process did nothing for {self._stall_seconds:.0f} seconds, and was ended."
                    fix = "If one call really takes that long, send smaller batches, or raise TUNEYARD_STALL_SECONDS."
                else:
                    cause = f"Its process had not loaded the model after {_LOAD_SECONDS} seconds, and was ended."
                    fix = "Have the operator check the worker's devices, and the disk that holds the model."
                self._fail(Failure(code="stalled", message=f"{cause} {fix}", retry=True))
                return

    def _serve(self) -> None:
        if not self._link.accept():
            return
        self._on_ready()
        self._start(self._listen)
        poll, serves = Poll(), False
        while not self._over.is_set():
            news = self._server.poll(poll)
            self._stall_seconds = news.stall_seconds
            self._forget(news)
            if news.serves and not serves:
                serves = True
                self._link.send(Request(id="serve", operation=Serve()))
            for errand in news.errands:
                self._begin(errand)
            if news.may_stop:
                self._stop()
                return
            after = news.errands[-1].delivery if news.errands else poll.after
            wait_seconds = 0 if self._stopping and not poll.stopping else news.wait_seconds
            poll = Poll(after=after, version=news.version, wait_seconds=wait_seconds, stopping=self._stopping)

    def _stop(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._open, _GRACE_SECONDS)
        self._has_stopped = True
        self._link.close()
        if not self._over.wait(_GRACE_SECONDS):
            self._trainer.kill()

    def _forget(self, news: Errands) -> None:
        """Tells the process to drop abandoned samples, and runs that have left this host."""
        with self._changed:
            unwanted = self._open.keys() - news.awaited - self._unwanted
            self._unwanted |= unwanted
            drawing = [id for id in unwanted - self._downloading if isinstance(self._open[id].operation, Sample)]
        for id in drawing:
            self._link.send(Request(id=id, operation=Abandon()))
        for run in self._runs - set(news.runs):
            self._link.send(Request(id=f"close-{run}-{time.monotonic_ns()}", run=run, operation=Close()))
        self._runs = set(news.runs)

    def _begin(self, errand: Errand) -> None:
        if folder := errand.folder:
            self._folders.hold(folder)
        must_download = bool(folder and self._folders.lacks(folder, errand.download))
        with self._changed:
            self._open[errand.id] = errand
            if must_download:
                self._downloading.add(errand.id)
        if must_download:
            # The server sends a run nothing more until its load has been answered, so this keeps the run's order.
            self._downloads.submit(self._guarded, self._download, errand)
        else:
            self._send(errand)

    def _send(self, errand: Errand) -> None:
        operation = errand.operation
        if isinstance(operation, Sample):
            # Always streamed, since the partial replies show that a long sample has not hung.
            operation = operation.model_copy(update={"streamed": True})
        self._link.send(Request(id=errand.id, run=errand.run, operation=operation))

    def _download(self, errand: Errand) -> None:
        assert errand.folder is not None
        try:
            self._folders.download(errand.folder, errand.download)
        except (TuneyardError, OSError) as error:
            return self._end(errand, _refusal(errand, f"The saved weights could not be fetched. {error}"))
        with self._changed:
            self._downloading.discard(errand.id)
            # Under the lock, so that it cannot follow the `Close` of a run that has been cancelled.
            if errand.id not in self._unwanted:
                return self._send(errand)
        return self._end(errand, _refusal(errand, "It is no longer wanted."))

    def _listen(self) -> None:
        for reply in self._link.replies():
            if errand := self._open.get(reply.id):
                self._handle_reply(errand, reply)

    def _handle_reply(self, errand: Errand, reply: Reply) -> None:
        answer = Answer(id=reply.id, outcome=reply.outcome)
        if isinstance(reply.outcome, Drawn):
            if isinstance(errand.operation, Sample) and errand.operation.streamed:
                self._outbox.put(answer)
        elif errand.upload and isinstance(reply.outcome, Done):
            with self._changed:
                self._uploading.add(errand.id)
            self._uploads.submit(self._guarded, self._upload, errand, answer)
        else:
            self._end(errand, answer)

    def _upload(self, errand: Errand, answer: Answer) -> None:
        assert errand.folder is not None
        assert errand.upload is not None
        try:
            answer.files = self._folders.upload(errand.folder, errand.upload)
        except (TuneyardError, OSError) as error:
            answer = _refusal(errand, f"The weights could not be stored. {error}")
        self._end(errand, answer)

    def _end(self, errand: Errand, answer: Answer) -> None:
        self._outbox.put(answer)
        with self._changed:
            del self._open[errand.id]
            for ids in (self._downloading, self._uploading, self._unwanted):
                ids.discard(errand.id)
            self._changed.notify_all()
        if errand.folder:
            self._folders.release(errand.folder)


def _refusal(errand: Errand, message: str) -> Answer:
    return Answer(id=errand.id, outcome=Refused(message=message, blame="server"))
