"""Uploads checkpoints beside training: one at a time, and of those that wait, only the newest."""

import shutil
import threading
from pathlib import Path
from typing import Literal

from tuneyard.client.worker import AttemptClient
from tuneyard.spec.errors import TuneyardError
from tuneyard.spec.manifest import Manifest, manifest_folder
from tuneyard.spec.workfolder import WorkFolder
from tuneyard.workers.reporter import Reporter
from tuneyard.workers.transfers import Transfers


class Shipper:
    def __init__(self, folder: WorkFolder, server: AttemptClient, transfers: Transfers, reporter: Reporter) -> None:
        self._folder = folder
        self._server = server
        self._transfers = transfers
        self._reporter = reporter
        self._changed = threading.Condition()
        self._waiting: int | None = None
        self._busy = False
        self._unsent: int | None = None
        threading.Thread(target=self._run, name="shipper", daemon=True).start()

    def offer(self, step: int) -> None:
        with self._changed:
            superseded, self._waiting = self._waiting, step
            self._changed.notify_all()
        if superseded is not None and superseded != step:
            shutil.rmtree(self._folder.checkpoint(superseded), ignore_errors=True)

    def drain(self) -> None:
        """Wait for the uploads, and give one that failed a last try: its folder is the only copy."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting is None and not self._busy)
        if self._unsent is not None:
            self._send(self._unsent)

    def ship(self, source: Path, kind: Literal["checkpoint", "result"], step: int) -> None:
        manifest = Manifest(
            kind=kind, step=step, files=self._transfers.upload_folder(source, manifest_folder(kind, step))
        )
        # The steps up to here are never run again, so their metrics must arrive before the checkpoint counts.
        self._reporter.flush()
        self._transfers.persist(lambda: self._server.commit(manifest))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting is not None)
                step, self._waiting, self._busy = self._waiting, None, True
            assert step is not None
            try:
                self._send(step)
            finally:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()

    def _send(self, step: int) -> None:
        if self._unsent is not None and self._unsent != step:
            shutil.rmtree(self._folder.checkpoint(self._unsent), ignore_errors=True)
        self._unsent = step
        try:
            self.ship(self._folder.checkpoint(step), "checkpoint", step)
        except (TuneyardError, OSError, ValueError) as error:
            self._reporter.warn(f"The checkpoint of step {step} was not stored: {error}")
        else:
            self._unsent = None
            shutil.rmtree(self._folder.checkpoint(step), ignore_errors=True)
