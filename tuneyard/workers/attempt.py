"""One attempt's work, in order: model, files, checkpoint, the trainer's program, result."""

import contextlib
import shutil
from pathlib import Path

from tuneyard.client.worker import AttemptClient
from tuneyard.spec.base import Message
from tuneyard.spec.errors import UnavailableError
from tuneyard.spec.events import CheckpointSaved, Ended, Log, Phase, Plan
from tuneyard.spec.export import ExportTask
from tuneyard.spec.worker import Finish, Grant, ResumePoint, SignedDownload
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.workers.machine import sampling
from tuneyard.workers.model_cache import ModelCache
from tuneyard.workers.reporter import Reporter
from tuneyard.workers.retry import patiently
from tuneyard.workers.shipper import Shipper
from tuneyard.workers.trainer_process import TrainerProcess
from tuneyard.workers.transfers import DOWNLOAD_PATIENCE_SECONDS, DamagedFileError, Transfers


class Placement(Message):
    """The first line of a supervisor's standard input."""

    work_folder: Path
    device_environment: dict[str, str]
    ranks: int
    """0 for an attempt that holds no device."""


class Launch(Message):
    """The second line, which a spare supervisor may wait long for."""

    server_url: str
    grant: Grant
    home: Path
    model_folder: Path | None
    """For an operator's model; empty if the folder has gone or changed since the job was placed."""
    stop_seconds: float


class AttemptRun:
    def __init__(self, launch: Launch, trainer: TrainerProcess, server: AttemptClient, reporter: Reporter) -> None:
        self._trainer = trainer
        self.has_progress = False
        """Whether stopping at once could lose training."""
        self._launch = launch
        self._grant = launch.grant
        self._folder = trainer.folder
        self._reporter = reporter
        self._transfers = Transfers(server, reporter.warn)
        self._shipper = Shipper(self._folder, server, self._transfers, reporter)

    def run(self) -> Finish:
        model_path = self._find_model()
        if (task := self._grant.task) is None:
            return Finish(outcome="succeeded")
        charted = sampling(self._reporter.emit, self._trainer.device_environment)
        with charted if isinstance(task, TrainerTask) else contextlib.nullcontext():
            self._write_task(task, model_path)
            ended = self._run_program()
        self._reporter.devices_released = True
        self._reporter.emit(Phase(phase="uploading"))
        # Also after a failure: the last good checkpoint is what the next attempt, or the user, has left.
        self._shipper.drain()
        if ended.outcome == "succeeded":
            self._shipper.ship(self._folder.result, "result", ended.step)
        return Finish(outcome=ended.outcome, failure=ended.failure)

    def _find_model(self) -> Path:
        grant = self._grant
        if grant.model.source == "folder":
            if self._launch.model_folder is None:
                raise UnavailableError(
                    f"The folder of the model {grant.model.name} has changed or gone on this worker."
                )
            return self._launch.model_folder
        cache = ModelCache(self._launch.home)
        access = grant.model, grant.model_is_restricted, grant.hub_token
        if path := patiently(lambda: cache.find(*access), DOWNLOAD_PATIENCE_SECONDS, self._reporter.warn):
            return path
        self._reporter.emit(Phase(phase="downloading_model"))
        return patiently(lambda: cache.download(*access), DOWNLOAD_PATIENCE_SECONDS, self._reporter.warn)

    def _write_task(self, task: TrainerTask | ExportTask, model_path: Path) -> None:
        self._reporter.emit(Phase(phase="downloading_data"))
        self._folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._transfers.download(self._grant.files, self._folder.root)
        except DamagedFileError as error:
            fix = "Submit it again: token files are then made anew. For a checkpoint's file, choose another checkpoint."
            raise DamagedFileError(f"A stored input is damaged. {error} {fix}") from error
        task.model_path = model_path
        if isinstance(task, TrainerTask) and (point := self._download_newest_checkpoint()):
            task.resume_step, task.best_step = point.step, self._download_best(point)
        self._folder.task.write_text(task.model_dump_json(indent=2))

    def _download_newest_checkpoint(self) -> ResumePoint | None:
        return next((point for point in self._grant.checkpoints if self._download(point.step, point.files)), None)

    def _download_best(self, point: ResumePoint) -> int | None:
        if not point.best_step or point.best_step == point.step:
            return point.best_step
        return point.best_step if point.best_files and self._download(point.best_step, point.best_files) else None

    def _download(self, step: int, files: list[SignedDownload]) -> bool:
        target = self._folder.checkpoint(step)
        try:
            self._transfers.download(files, target)
        except DamagedFileError as error:
            self._reporter.warn(f"The checkpoint of step {step} is damaged, and is passed over. {error}")
            shutil.rmtree(target, ignore_errors=True)
            return False
        return True

    def _run_program(self) -> Ended:
        self._reporter.emit(Phase(phase="loading"))
        self._trainer.start(
            self._grant.secrets, on_output=lambda line: self._reporter.emit(Log(level="output", message=line))
        )
        if self._grant.kind == "export":
            self._trainer.die_first_when_memory_runs_out()
        ended = None
        for event in self._trainer.events():
            match event.body:
                case Ended():
                    ended, self.has_progress = event.body, True
                case CheckpointSaved():
                    self._shipper.offer(event.body)
                case Phase(phase="loading"):
                    pass  # Reported above, since a trainer that is still importing cannot.
                case body:
                    self.has_progress |= isinstance(body, Plan)
                    self._reporter.emit(body, event.time)
        return ended or Ended(outcome="failed", failure=self._trainer.death())
