"""One attempt's work, in order: model, data, checkpoint, trainer, result."""

import shutil
from pathlib import Path

from tuneyard.client.worker import AttemptClient
from tuneyard.spec.base import Message
from tuneyard.spec.errors import UnavailableError
from tuneyard.spec.events import CheckpointSaved, Ended, Log, Phase, Plan
from tuneyard.spec.worker import CPU, Finish, Grant
from tuneyard.spec.workfolder import TrainerTask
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
    """0 for an attempt that trains nothing."""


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
        if self._grant.kind == "fetch":
            return Finish(outcome="succeeded")
        self._write_task(model_path)
        ended = self._train()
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

    def _write_task(self, model_path: Path) -> None:
        grant = self._grant
        self._reporter.emit(Phase(phase="downloading_data"))
        self._folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = [*grant.train_files, *filter(None, [grant.evaluation_file])]
        try:
            self._transfers.download(list({file.name: file for file in files}.values()), self._folder.root)
        except DamagedFileError as error:
            raise DamagedFileError(f"The job's tokenised data is damaged. {error} Submit the job again.") from error
        task = TrainerTask(
            job_id=grant.job_id,
            spec=grant.spec,
            model_path=model_path,
            model_revision=grant.model.revision if grant.model.source == "hub" else None,
            train_files=[file.name for file in grant.train_files],
            evaluation_file=grant.evaluation_file.name if grant.evaluation_file else None,
            resume_step=self._download_checkpoint(),
            layout=grant.layout,
            cpu=grant.spec.resources.gpu_type == CPU,
        )
        self._folder.task.write_text(task.model_dump_json(indent=2))

    def _download_checkpoint(self) -> int | None:
        for checkpoint in self._grant.checkpoints:
            target = self._folder.checkpoint(checkpoint.step)
            try:
                self._transfers.download(checkpoint.files, target)
            except DamagedFileError as error:
                self._reporter.warn(f"The checkpoint of step {checkpoint.step} is damaged, and is passed over. {error}")
                shutil.rmtree(target, ignore_errors=True)
            else:
                return checkpoint.step
        return None

    def _train(self) -> Ended:
        self._reporter.emit(Phase(phase="loading"))
        self._trainer.start(
            {"WANDB_API_KEY": self._grant.wandb_key} if self._grant.wandb_key else {},
            on_output=lambda line: self._reporter.emit(Log(level="output", message=line)),
        )
        ended = None
        for event in self._trainer.events():
            match event.body:
                case Ended():
                    ended, self.has_progress = event.body, True
                case CheckpointSaved(step=step):
                    self._shipper.offer(step)
                case Phase(phase="loading"):
                    pass  # Reported above, since a trainer that is still importing cannot.
                case body:
                    self.has_progress |= isinstance(body, Plan)
                    self._reporter.emit(body, event.time)
        return ended or Ended(outcome="failed", failure=self._trainer.death())
