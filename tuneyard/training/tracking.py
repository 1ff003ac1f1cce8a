"""Copies a job's metrics to Weights & Biases, on a thread of its own so that an outage cannot hold up training."""

import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuneyard.spec.events import Evaluated, EventBody, Step, TrackerStarted
from tuneyard.spec.job import Wandb
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.training.eventlog import EventLog
from tuneyard.training.process import StopRequestedError, rank_index

START_SECONDS = 60
FINISH_SECONDS = 20


@contextmanager
def tracking(task: TrainerTask, events: EventLog) -> Iterator[None]:
    settings = task.spec.tracking.wandb
    if settings is None or rank_index() != 0:
        yield
        return
    tracker = _WandbTracker(task, settings, events)
    events.listeners.append(tracker.listen)
    tracker.start()
    try:
        yield
    except BaseException as error:
        tracker.finish(error)
        raise
    tracker.finish(None)


class _WandbTracker(threading.Thread):
    def __init__(self, task: TrainerTask, settings: Wandb, events: EventLog) -> None:
        super().__init__(name="wandb", daemon=True)
        self._task = task
        self._settings = settings
        self._events = events
        self._inbox: queue.SimpleQueue[Step | Evaluated | None] = queue.SimpleQueue()
        self._failed = False
        # Outside the work folder, which must never hold the key or anything that the client derives from it.
        self._scratch = tempfile.mkdtemp(prefix="tuneyard-wandb-")

    def listen(self, body: EventBody) -> None:
        if isinstance(body, Step | Evaluated) and self.is_alive():
            self._inbox.put(body)

    def finish(self, error: BaseException | None) -> None:
        self._failed = error is not None and not isinstance(error, StopRequestedError)
        self._inbox.put(None)
        self.join(FINISH_SECONDS)
        if self.is_alive():
            self._events.warning("W&B did not answer in time, so its run may lack metrics. This page has them all.")
        shutil.rmtree(self._scratch, ignore_errors=True)

    def run(self) -> None:
        try:
            run = self._open()
            self._events.emit(TrackerStarted(tracker="wandb", url=None if run.offline else run.url))
            while (body := self._inbox.get()) is not None:
                if isinstance(body, Step):
                    run.log({"step": body.step, **body.metrics})
                else:
                    run.summary.update({f"base_{body.metric}": body.base, f"tuned_{body.metric}": body.tuned})
            run.finish(exit_code=int(self._failed))
        except Exception as error:
            reason = str(error) or type(error).__name__
            if key := os.environ.get("WANDB_API_KEY"):
                reason = reason.replace(key, "…")
            self._events.warning(
                f"Training goes on without W&B, which failed: {reason.rstrip('. ')}. "
                "Check the W&B key, project and entity."
            )

    def _open(self) -> Any:
        import wandb

        spec = self._task.spec
        run = wandb.init(
            id=self._task.job_id,
            resume="allow",
            name=spec.name,
            project=self._settings.project,
            entity=self._settings.entity,
            config=spec.model_dump(mode="json", exclude={"tracking"}),
            dir=os.environ.get("WANDB_DIR", self._scratch),
            settings=wandb.Settings(
                init_timeout=START_SECONDS,
                silent=True,
                console="off",
                # The worker's paths, packages and host are the operator's, and the W&B account is a user's.
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_save_requirements=False,
            ),
        )
        # W&B's own step may only rise, but a resumed job repeats the steps since its checkpoint.
        run.define_metric("*", step_metric="step")
        return run
