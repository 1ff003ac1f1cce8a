"""`python -m tuneyard.workers.supervisor`: the process that runs one attempt and reports on it.

The work happens on a second thread. This one watches for reasons to stop, so that an order takes effect even in the
middle of a download.
"""

import contextlib
import errno
import json
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Future, wait
from typing import NoReturn

from tuneyard.client.worker import AttemptClient
from tuneyard.common.errors import ConflictError, TuneyardError, UnavailableError
from tuneyard.common.logs import configure_logging
from tuneyard.spec.events import DISK_FULL, Failure
from tuneyard.spec.judges import KEYS_VARIABLE
from tuneyard.spec.worker import Finish
from tuneyard.workers.launchers.base import Trainer
from tuneyard.workers.launchers.placement import Placement
from tuneyard.workers.supervisor.attempt import AttemptRun, DamagedCheckpointError, Launch
from tuneyard.workers.supervisor.reporter import Reporter

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_FINAL_REPORT_SECONDS = 5


class Supervisor:
    def __init__(self, launch: Launch, trainer: Trainer) -> None:
        self._trainer = trainer
        assignment = launch.assignment
        hub_tokens = [assignment.hub_token, *(judge.hub_token for judge in assignment.judges.values())]
        secrets = [secret for secret in (assignment.token, *hub_tokens, *assignment.secrets.values()) if secret]
        secrets += json.loads(assignment.secrets.get(KEYS_VARIABLE, "{}")).values()
        self._server = AttemptClient(launch.server_url, assignment.token)
        self._reporter = Reporter(
            self._server, assignment.heartbeat_seconds, secrets, lambda: trainer.waiting_reason, assignment.member
        )
        self._run = AttemptRun(launch, trainer, self._server, self._reporter)
        self._stop_seconds = launch.stop_seconds
        self._deadline = float("inf")

    def hand_back(self) -> None:
        """The worker is stopping: save what can be saved within its grace period."""
        self._deadline = min(self._deadline, time.monotonic() + self._stop_seconds)

    def supervise(self) -> None:
        outcome: Future[Finish] = Future()
        threading.Thread(target=lambda: outcome.set_result(self._work()), name="work", daemon=True).start()
        while not wait([outcome], _WATCH_SECONDS).done and not self._must_stop_now():
            if self._should_stop():
                self._trainer.request_stop()
            if self._reporter.order == "abandon" and not self._reporter.devices_released:
                self._trainer.kill()
        if not outcome.done() and self._run.has_progress and self._is_out_of_time():
            cause = f"The worker is stopping, and its {self._stop_seconds:g} seconds ran out before all was stored."
            warning = f"{cause} What came after the last checkpoint is lost. Its operator can raise --stop-seconds."
            logger.warning("%s", warning)
            self._reporter.warn(warning)
        finish = outcome.result() if outcome.done() else Finish(outcome="stopped", is_abrupt=self._run.has_progress)
        if finish.outcome == "stopped" and self._deadline < float("inf"):
            finish.reason = finish.reason or "worker_stopped"
        self._trainer.kill()
        self._reporter.devices_released = True
        self._send(finish)

    def _should_stop(self) -> bool:
        return self._reporter.order in ("pause", "yield", "abandon") or self._deadline < float("inf")

    def _is_out_of_time(self) -> bool:
        """An upload that makes progress extends the deadline: it holds no device, and is the only copy."""
        progress_at = self._run.upload_progress_at if self._reporter.devices_released else -math.inf
        return time.monotonic() > max(self._deadline, progress_at + self._stop_seconds)

    def _must_stop_now(self) -> bool:
        unwanted = self._reporter.order == "cancel" or self._reporter.stale.is_set()
        return unwanted or self._is_out_of_time() or (self._should_stop() and not self._run.has_progress)

    def _work(self) -> Finish:
        try:
            return self._run.run()
        except Exception as error:
            return Finish(outcome="failed", failure=_explain(error))

    def _send(self, finish: Finish) -> None:
        """Retries until the server answers. It may be down for minutes, and only it can end the attempt."""
        if failure := finish.failure:
            failure.message = self._reporter.redact(failure.message)
            failure.traceback = failure.traceback and self._reporter.redact(failure.traceback)[-50_000:]
        if finish.outcome == "stopped" and not self._run.has_progress:
            self._deadline = min(self._deadline, time.monotonic() + _FINAL_REPORT_SECONDS)
        while not self._reporter.stale.is_set():
            try:
                if self._reporter.flush(_FINAL_REPORT_SECONDS):
                    return self._server.finish(finish)
            except UnavailableError:
                time.sleep(1)
            except TuneyardError as error:
                return logger.warning("The server did not take the attempt's end: %s", error.message)
            if self._is_out_of_time():
                break
        return None


def _explain(error: Exception) -> Failure:
    if isinstance(error, DamagedCheckpointError):
        return error.failure
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, TuneyardError):
        # A conflict here is a store that has lost part of an upload, which is no mistake of the user's.
        retry = isinstance(error, UnavailableError | ConflictError)
        return Failure(code=error.code, message=error.message, traceback=trace, retry=retry)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DISK_FULL.model_copy(update={"traceback": trace})
    message = f"The supervisor failed with {type(error).__name__}: {error}. Show the traceback to the operator."
    return Failure(code="internal", message=message, traceback=trace, retry=True)


def main() -> NoReturn:
    configure_logging()
    trainer = Placement.model_validate_json(sys.stdin.buffer.readline()).trainer()
    if not (launch := sys.stdin.buffer.readline()):
        # This supervisor was on standby, and is no longer needed.
        trainer.kill()
        os._exit(0)
    supervisor = Supervisor(Launch.model_validate_json(launch), trainer)
    signal.signal(signal.SIGTERM, lambda number, frame: supervisor.hand_back())

    def wait_for_end_of_input() -> None:
        # The worker closes the pipe to ask for a hand-back, and its death closes it too.
        with contextlib.suppress(OSError):
            os.read(0, 1)
        supervisor.hand_back()

    threading.Thread(target=wait_for_end_of_input, name="watch-worker", daemon=True).start()
    supervisor.supervise()
    # A transfer that was cut short may still be retrying, and the interpreter would wait for its threads.
    os._exit(0)


if __name__ == "__main__":
    main()
