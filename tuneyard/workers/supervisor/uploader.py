"""Uploads checkpoints during training. If it falls behind, it skips all but the newest, best and kept epochs."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from tuneyard.client.worker import AttemptClient
from tuneyard.common.errors import ConflictError, UnavailableError
from tuneyard.spec.events import CheckpointSaved
from tuneyard.spec.manifest import Manifest, manifest_folder
from tuneyard.spec.members import MEMBER_LOST
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.machine import disk
from tuneyard.workers.supervisor.reporter import Reporter
from tuneyard.workers.supervisor.transfers import Transfers

# We keep this many failed uploads, plus the best checkpoint. More would fill the disk.
_MOST_UNSENT = 2


class Uploader:
    def __init__(
        self,
        folder: WorkFolder,
        server: AttemptClient,
        transfers: Transfers,
        reporter: Reporter,
        keep: Callable[[int, Path, int | None], None],
        stop_training: Callable[[], None],
    ) -> None:
        """`keep` gets the step, folder and best step of each newest commit, before that folder is deleted."""
        self.may_skip = True
        """Not for one of several machines, which could each skip a different checkpoint."""
        self._folder = folder
        self._server = server
        self._transfers = transfers
        self._reporter = reporter
        self._keep = keep
        self._stop_training = stop_training
        self._newest_stored = 0
        self._changed = threading.Condition()
        self._waiting: dict[int, CheckpointSaved] = {}
        self._best_step: int | None = None
        self._busy = False
        # Those whose upload failed. Their folders are the only copies.
        self._unsent: dict[int, CheckpointSaved] = {}
        threading.Thread(target=self._run, name="uploader", daemon=True).start()

    def offer(self, saved: CheckpointSaved) -> None:
        with self._changed:
            self._waiting[saved.step], self._best_step = saved, saved.best_step
            superseded = [
                step for step in self._droppable_steps() if self.may_skip and not self._waiting[step].keeps_epoch
            ]
            for step in superseded:
                del self._waiting[step]
            self._changed.notify_all()
        for step in superseded:
            self._delete(step)

    def free_space(self, wanted_bytes: int) -> None:
        """Give up the kept epochs that wait, oldest first, until that much is free. A full disk would end training."""
        while disk.free_bytes(self._folder.root) < wanted_bytes:
            with self._changed:
                if not (steps := self._droppable_steps()):
                    return
                del self._waiting[steps[0]]
            self._delete(steps[0])
            self._reporter.warn(
                f"The checkpoint of step {steps[0]} ends an epoch, but is not kept: uploads have fallen behind, and "
                "the worker's disk has no room for it to wait."
            )

    def _droppable_steps(self) -> list[int]:
        """The waiting steps that no resume needs, oldest first."""
        return [step for step in sorted(self._waiting)[:-1] if step != self._best_step]

    def drain(self) -> None:
        """Wait for the uploads, and give those that failed a last try, newest first."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._busy)
        for step in sorted(self._unsent, reverse=True):
            if saved := self._unsent.get(step):
                self._send(saved)

    def require_newest_stored(self) -> None:
        """Call it after `drain`."""
        if (step := max(self._unsent, default=0)) > self._newest_stored:
            raise UnavailableError(
                f"The checkpoint of step {step} could not be stored, so the training since the last one is lost. "
                "The log says why. Check that the storage has room and takes writes.",
                code="checkpoint_not_stored",
            )

    def upload(
        self, source: Path, kind: Literal["checkpoint", "result"], step: int, best_step: int | None = None
    ) -> None:
        files = self._transfers.upload_folder(source, manifest_folder(kind, step))
        manifest = Manifest(kind=kind, step=step, files=files, best_step=best_step)
        # The steps up to here are never run again, so their metrics must arrive before the checkpoint counts.
        self._reporter.flush()
        self._transfers.retry_upload(lambda: self._server.commit(manifest))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                saved, self._busy = self._waiting.pop(min(self._waiting)), True
            try:
                # A resume from this checkpoint will want the best one too.
                if saved.best_step and (best := self._unsent.get(saved.best_step)):
                    self._send(best)
                self._send(saved)
            finally:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()

    def _send(self, saved: CheckpointSaved) -> None:
        try:
            self.upload(self._folder.checkpoint(saved.step), "checkpoint", saved.step, saved.best_step)
        except Exception as error:
            if isinstance(error, ConflictError) and error.code == MEMBER_LOST:
                return self._delete(saved.step)
            # Whatever it is, it must not end this thread: no later checkpoint would be stored.
            self._reporter.warn(
                f"The checkpoint of step {saved.step} was not stored: {str(error) or type(error).__name__}"
            )
            is_second = saved.step not in self._unsent and any(step > self._newest_stored for step in self._unsent)
            if is_second:
                self._reporter.warn("Training stops, since nothing that it learns is being stored.")
                self._stop_training()
            self._unsent[saved.step] = saved
            needless = sorted(step for step in self._unsent if step != self._best_step)[:-_MOST_UNSENT]
        else:
            if saved.step > self._newest_stored:
                self._newest_stored = saved.step
                self._keep(saved.step, self._folder.checkpoint(saved.step), saved.best_step)
            needless = [saved.step, *(step for step in self._unsent if step < saved.step and step != self._best_step)]
        for step in needless:
            self._unsent.pop(step, None)
            self._delete(step)
        return None

    def _delete(self, step: int) -> None:
        shutil.rmtree(self._folder.checkpoint(step), ignore_errors=True)
