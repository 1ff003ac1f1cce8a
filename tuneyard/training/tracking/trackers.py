"""Copies a job's metrics to its trackers, each on a thread of its own so that an outage cannot hold up training."""

import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuneyard.common.errors import UnavailableError
from tuneyard.spec.events import Evaluated, EventBody, Scored, Step, TrackerStarted
from tuneyard.spec.verdict import SIDE_NAMES
from tuneyard.spec.workfolder import OFFLINE_RUNS_VARIABLE, TrainerTask
from tuneyard.training.runtime.eventlog import EventLog
from tuneyard.training.runtime.process import StopRequestedError, rank_index
from tuneyard.training.tracking.clients import Client, Outcome, SwanlabClient, WandbClient

FINISH_SECONDS = 20
MOST_WAITING = 10_000
# The wait before a run is opened again doubles from the first to the second.
RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30, 3600
_OFFLINE_MODES = ("offline", "dryrun", "local")


@contextmanager
def tracking(task: TrainerTask, events: EventLog) -> Iterator[None]:
    relays = [_Relay(client, events, task.job_id) for client in _clients_of(task)] if rank_index() == 0 else []
    for relay in relays:
        events.listeners.append(relay.listen)
        relay.start()
    outcome: Outcome = "failed"
    try:
        yield
        outcome = "succeeded"
    except StopRequestedError:
        outcome = "stopped"
        raise
    finally:
        deadline = time.monotonic() + FINISH_SECONDS
        for relay in relays:
            relay.end(outcome)
        for relay in relays:
            relay.wait_until(deadline)


def _clients_of(task: TrainerTask) -> list[Client]:
    tracking = task.spec.tracking
    clients: list[Client] = []
    if tracking.wandb:
        clients.append(WandbClient(task, tracking.wandb))
    if tracking.swanlab:
        clients.append(SwanlabClient(task, tracking.swanlab))
    if tracking.mlflow:
        # A machine that only runs the GPU check has no httpx.
        from tuneyard.training.tracking.mlflow import MlflowClient

        clients.append(MlflowClient(task, tracking.mlflow))
    return clients


class _Relay(threading.Thread):
    def __init__(self, client: Client, events: EventLog, job_id: str) -> None:
        super().__init__(name=client.name, daemon=True)
        self._job_id = job_id
        self._client = client
        self._events = events
        self._key = os.environ.get(client.key_variable, "").strip()
        self._changed = threading.Condition()
        # When it is full the oldest goes, so the verdict never does.
        self._waiting: deque[Step | Scored | Evaluated] = deque(maxlen=MOST_WAITING)
        self._dropped = 0
        self._outcome: Outcome | None = None
        self._scratch: str | None = None

    def listen(self, body: EventBody) -> None:
        if isinstance(body, Step | Scored | Evaluated):
            with self._changed:
                self._dropped += len(self._waiting) == self._waiting.maxlen
                self._waiting.append(body)
                self._changed.notify()

    def end(self, outcome: Outcome) -> None:
        with self._changed:
            self._outcome = outcome
            self._changed.notify()

    def wait_until(self, deadline: float) -> None:
        self.join(max(0, deadline - time.monotonic()))
        if self.is_alive():
            self._events.warning(
                f"{self._client.title} did not answer in time, so its run may lack metrics. This page has them all."
            )
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def run(self) -> None:
        client = self._client
        # The client would use the key of whoever runs the worker, and put a user's job in their account.
        if not self._key:
            self._events.warning(f"Training goes on without {client.title}. Save its key on your account page.")
            return
        try:
            if not self._open(self._make_folder()):
                return
            while (body := self._next()) is not None:
                self._send(body)
            assert self._outcome is not None
            client.finish(self._outcome)
        except Exception as error:
            self._warn_of(error)
        else:
            if self._dropped:
                self._events.warning(
                    f"{client.title} fell behind, so its run lacks {self._dropped:,} entries. This page has them all."
                )

    def _make_folder(self) -> str:
        """Outside the work folder, which must never hold the key or anything that the client derives from it."""
        client = self._client
        chosen = os.environ.get(client.folder_variable)
        if os.environ.get(client.mode_variable, "").lower() in _OFFLINE_MODES:
            kept = Path(os.environ.get(OFFLINE_RUNS_VARIABLE, "offline-runs"), self._job_id, client.name)
            folder = Path(chosen or kept).absolute()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._events.info(
                f"{client.title} is offline on this worker, so its run is kept there, under {folder}. "
                f"The operator can send it with `{client.name} sync`."
            )
            return str(folder)
        if chosen:
            return chosen
        self._scratch = tempfile.mkdtemp(prefix=f"tuneyard-{client.name}-")
        return self._scratch

    def _open(self, folder: str) -> bool:
        """Tries until the job ends. Once a run is open, the client itself rides out an outage."""
        seconds = RETRY_SECONDS
        while True:
            is_last_try = self._outcome is not None
            try:
                url = self._client.open(folder)
            except Exception as error:
                may_be_back = isinstance(error, UnavailableError) and not is_last_try
                if seconds == RETRY_SECONDS:
                    self._warn_of(error)
            else:
                self._events.emit(TrackerStarted(tracker=self._client.name, url=url))
                return True
            with self._changed:
                if self._changed.wait_for(lambda: self._outcome, seconds) and not may_be_back:
                    return False
            seconds = min(2 * seconds, _LONGEST_RETRY_SECONDS)

    def _next(self) -> Step | Scored | Evaluated | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._outcome)
            return self._waiting.popleft() if self._waiting else None

    def _send(self, body: Step | Scored | Evaluated) -> None:
        if isinstance(body, Step):
            self._client.log(body.step, body.metrics)
        elif isinstance(body, Scored):
            self._client.log(body.step, {f"evaluation/{body.metric}": body.value})
        else:
            figures = {f"base_{body.metric}": body.base, f"tuned_{body.metric}": body.tuned, "rows": body.rows}
            if body.interval:
                figures["change_low"], figures["change_high"] = body.interval
            if task := body.task:
                figures |= {f"task/{side}": score for side in SIDE_NAMES if (score := getattr(task, side)) is not None}
            self._client.conclude(body.step, body.verdict, {f"verdict/{name}": n for name, n in figures.items()})

    def _warn_of(self, error: Exception) -> None:
        client = self._client
        reason = str(error).replace(self._key, "…") or type(error).__name__
        self._events.warning(
            f"Training goes on without {client.title}, which failed: {' '.join(reason.split())[:400].rstrip('. ')}. "
            f"Check the {client.title} key and the tracking.{client.name} settings."
        )
