"""Sends an attempt's events and renews its lease, on a thread of its own so that nothing else can delay either."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate, islice

from tuneyard.client.connection import AuthenticationError
from tuneyard.client.worker import AttemptClient
from tuneyard.common.errors import StaleAttemptError, TuneyardError, UnavailableError
from tuneyard.spec.events import Event, EventBody, Log, Machine, Rollouts
from tuneyard.spec.members import Contact, labelled
from tuneyard.spec.worker import Order, Report

logger = logging.getLogger(__name__)

_PACE_SECONDS = 0.25
_BATCH_EVENTS = 400
# The server takes 8 MiB, and a report that it refuses is lost with every step in it.
_BATCH_BYTES = 4 * 2**20
_LONGEST_LINE = 4000
_LONGEST_REASON = 1000
# Past this backlog, libraries' output is dropped and counted.
_MOST_WAITING = 50_000
# Rollouts and machine samples only illustrate, so they go sooner. No other event is ever dropped.
_MOST_WAITING_FOR_SAMPLES = 5000


class Reporter:
    def __init__(
        self,
        server: AttemptClient,
        heartbeat_seconds: float,
        secrets: list[str],
        waiting_reason: Callable[[], str | None] = lambda: None,
        member: int | None = None,
    ) -> None:
        self._member = member
        self._contact: Contact | None = None
        self._members: list[Contact] = []
        self.order: Order | None = None
        self.stale = threading.Event()
        self.devices_released = False
        self._server = server
        self._heartbeat_seconds = heartbeat_seconds
        self._secrets = secrets
        self._waiting_reason = waiting_reason
        self._changed = threading.Condition()
        self._waiting: deque[Event] = deque()
        self._count = 0
        self._dropped = 0
        threading.Thread(target=self._run, name="reporter", daemon=True).start()

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]")
        return text

    def emit(self, body: EventBody) -> None:
        """The supervisor's own. Those of a member name its machine."""
        if self._member is not None and isinstance(body, Log):
            self._queue(Log(level=body.level, message=labelled(body.message, self._member)))
        elif self._member is not None and isinstance(body, Machine):
            self._queue(body.model_copy(update={"machine": self._member + 1}))
        elif not self._member:
            self._queue(body)

    def relay(self, event: Event) -> None:
        """The trainer's. Every member has the same ones, so only the first sends them."""
        if not self._member:
            self._queue(event.body, event.time)

    def exchange(self, contact: Contact | None) -> list[Contact]:
        """Reports carry this from now on. Returns the members that the last answer named."""
        with self._changed:
            self._contact = contact
            self._changed.notify_all()
        return self._members

    def _queue(self, body: EventBody, at: float | None = None) -> None:
        with self._changed:
            if isinstance(body, Rollouts | Machine) and len(self._waiting) > _MOST_WAITING_FOR_SAMPLES:
                return
            if isinstance(body, Log):
                if body.level == "output" and len(self._waiting) > _MOST_WAITING:
                    self._dropped += 1
                    return
                body = Log(level=body.level, message=self.redact(body.message)[:_LONGEST_LINE])
            self._count += 1
            self._waiting.append(Event(number=self._count, time=at or time.time(), body=body))
            self._changed.notify_all()

    def warn(self, message: str) -> None:
        self.emit(Log(level="warning", message=message))

    def flush(self, timeout_seconds: float | None = None) -> bool:
        """Wait until the server has every event emitted so far. False if the time ran out first."""
        with self._changed:
            target = self._count
            return self._changed.wait_for(
                lambda: not self._waiting or self._waiting[0].number > target or self.stale.is_set(), timeout_seconds
            )

    def _run(self) -> None:
        while not self.stale.is_set():
            with self._changed:
                oldest = list(islice(self._waiting, _BATCH_EVENTS))
            batch = _within_size(oldest)
            answered = self._send(batch)
            with self._changed:
                if answered:
                    for _ in batch:
                        self._waiting.popleft()
                self._changed.notify_all()
                if self._dropped and not self._waiting:
                    self.warn(f"{self._dropped:,} lines of output were dropped while the server was away.")
                    self._dropped = 0
            if not answered or len(oldest) == len(batch) < _BATCH_EVENTS:
                time.sleep(_PACE_SECONDS if answered else min(1, self._heartbeat_seconds))
            with self._changed:
                self._changed.wait_for(
                    lambda: self._waiting or self._contact, max(0, self._heartbeat_seconds - _PACE_SECONDS)
                )

    def _send(self, batch: list[Event]) -> bool:
        try:
            reason = self.redact(self._waiting_reason() or "")[:_LONGEST_REASON] or None
            report = Report(
                events=batch, waiting_reason=reason, devices_released=self.devices_released, contact=self._contact
            )
            reply = self._server.report(report)
            self.order, self._members = reply.order, reply.members
        except (StaleAttemptError, AuthenticationError):
            self.stale.set()
        except UnavailableError as error:
            logger.debug("Could not report: %s", error.message)
            return False
        except TuneyardError as error:
            # Sending the same events again would be refused again, and the lease would run out over a log line.
            logger.error("The server refused %s events: %s", len(batch), error.message)
        except Exception:
            # Nothing may end this thread: without it, the attempt would never learn that it should stop.
            logger.exception("Could not report")
            return False
        return True


def _within_size(events: list[Event]) -> list[Event]:
    """An event that is too large by itself goes alone, so that only it is refused."""
    for count, size in enumerate(accumulate(len(event.model_dump_json().encode()) for event in events)):
        if size > _BATCH_BYTES:
            return events[: max(1, count)]
    return events
