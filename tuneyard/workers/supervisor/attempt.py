"""One attempt's work, in order: model, files, checkpoint, the trainer's program, result."""

import contextlib
import shutil
import time
from functools import partial
from pathlib import Path

from tuneyard.client.retry import with_retries
from tuneyard.client.worker import AttemptClient
from tuneyard.common.errors import UnavailableError
from tuneyard.common.schema import Message
from tuneyard.spec.events import DISK_FULL, CheckpointSaved, Ended, Failure, Log, Phase, Plan
from tuneyard.spec.export import ExportTask
from tuneyard.spec.generation import GenerationTask
from tuneyard.spec.interactive import HostTask
from tuneyard.spec.members import LINK_FAILED, MEMBER_LOST
from tuneyard.spec.worker import Assignment, Finish, ModelRef, ResumePoint, SignedDownload
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.workers.hosting.relay import Relay
from tuneyard.workers.launchers.base import Trainer
from tuneyard.workers.machine import disk
from tuneyard.workers.machine.links import Meeting
from tuneyard.workers.models.hub_cache import ModelCache
from tuneyard.workers.supervisor.checkpoint_cache import CheckpointCache
from tuneyard.workers.supervisor.reporter import Reporter
from tuneyard.workers.supervisor.stalls import watching_for_stalls
from tuneyard.workers.supervisor.transfers import DOWNLOAD_RETRY_SECONDS, DamagedFileError, Transfers
from tuneyard.workers.supervisor.uploader import Uploader


class Launch(Message):
    """The second line of a supervisor's standard input, which names its attempt. A standby waits for it."""

    server_url: str
    assignment: Assignment
    home: Path
    model_folders: dict[str, Path]
    """The operator's models, by key. One may have gone or changed since the job was placed."""
    stop_seconds: float
    worker_name: str = ""
    interface: str | None = None
    """For the links to a job's other machines."""


class DamagedCheckpointError(Exception):
    def __init__(self, step: int) -> None:
        message = f"The checkpoint of step {step} is damaged in the storage."
        self.failure = Failure(code="checkpoint_unusable", message=message, retry=True, unusable_step=step)


class AttemptRun:
    def __init__(self, launch: Launch, trainer: Trainer, server: AttemptClient, reporter: Reporter) -> None:
        self._trainer = trainer
        self.has_progress = False
        """Whether stopping at once could lose training."""
        self._launch = launch
        self._assignment = launch.assignment
        self._folder = trainer.folder
        self._server = server
        self._reporter = reporter
        self._transfers = Transfers(server, reporter.warn)
        self._checkpoint_cache = CheckpointCache(launch.home)
        self._keep = partial(self._checkpoint_cache.keep, self._assignment.work_id)
        self._uploader = Uploader(self._folder, server, self._transfers, reporter, self._keep, trainer.request_stop)
        self._uploader.may_skip = self._assignment.member is None
        self._began_at = time.monotonic()
        self._fetched_steps: list[int] = []
        self._saved_step = 0
        self._stall: Failure | None = None

    @property
    def upload_progress_at(self) -> float:
        return self._transfers.upload_progress_at

    def run(self) -> Finish:
        assignment = self._assignment
        meeting = self._test_links()
        model_path = self._find_model(assignment.model, assignment.model_is_restricted, assignment.hub_token)
        if (task := assignment.task) is None:
            return Finish(outcome="succeeded")
        if isinstance(task, TrainerTask | GenerationTask):
            for name, judge in assignment.judges.items():
                task.judges[name].model_path = self._find_model(judge.model, judge.is_restricted, judge.hub_token)
        self._require_space(model_path)
        if isinstance(task, HostTask):
            return self._host(task, model_path)
        with (
            self._trainer.sampling_metrics(self._reporter.emit)
            if isinstance(task, TrainerTask)
            else contextlib.nullcontext()
        ):
            self._write_task(task, model_path, meeting)
            ended = self._run_program()
        self._reporter.devices_released = True
        is_abrupt = ended.failure is not None
        if isinstance(task, TrainerTask):
            ended = self._keep_result_if_saved(ended)
        self._reporter.emit(Phase(phase="uploading"))
        # Also after a failure: the last good checkpoint is what the next attempt, or the user, has left.
        self._uploader.drain()
        if ended.outcome == "succeeded":
            self._uploader.upload(self._folder.result, "result", ended.step)
        elif ended.outcome == "stopped":
            self._uploader.require_newest_stored()
        return Finish(
            outcome=ended.outcome, failure=ended.failure, reason=self._trainer.stop_reason, is_abrupt=is_abrupt
        )

    def _test_links(self) -> Meeting | None:
        """First of all, so that a firewall is named before the downloads."""
        launch, member = self._launch, self._assignment.member
        if member is None or self._assignment.task is None:
            return None
        if launch.interface is None:
            raise UnavailableError("This worker has been restarted without --interface.", code=LINK_FAILED)
        meeting = Meeting(launch.worker_name, launch.interface, member, self._reporter.exchange)
        self._reporter.emit(Log(message=meeting.test_links()))
        return meeting

    def _keep_result_if_saved(self, ended: Ended) -> Ended:
        """If the trainer fails in its final evaluation and will not be retried, the saved result still counts."""
        if ended.failure is None or not self._folder.result.is_dir():
            return ended
        # The member that failed first decides, by storing its part of the result or not.
        if ended.failure.retry and not (ended.failure.code == MEMBER_LOST and self._assignment.member is not None):
            return ended
        if not ended.failure.retry:
            message = f"The result is saved, but could not be compared with the base model. {ended.failure.message}"
            self._warn(message, ended.failure.traceback)
        # The last step always has a checkpoint.
        return Ended(outcome="succeeded", step=self._saved_step)

    def _host(self, task: HostTask, model_path: Path) -> Finish:
        def note_ready() -> None:
            self.has_progress = True

        with Relay(self._trainer, self._server, self._transfers, note_ready) as relay:
            task.socket = relay.address
            self._write_task(task, model_path)
            with self._trainer.sampling_metrics(self._reporter.emit):
                ended = self._run_program()
            self._reporter.devices_released = True
        return relay.finish(ended)

    def _find_model(self, model: ModelRef, is_restricted: bool, hub_token: str | None) -> Path:
        if model.source == "folder":
            if model.key not in self._launch.model_folders:
                raise UnavailableError(f"The folder of the model {model.name} has changed or gone on this worker.")
            return self._launch.model_folders[model.key]
        cache, access = ModelCache(self._launch.home), (model, is_restricted, hub_token)
        if path := with_retries(lambda: cache.find(*access), DOWNLOAD_RETRY_SECONDS, self._reporter.warn):
            return path
        self._reporter.emit(Phase(phase="downloading_model"))
        return with_retries(lambda: cache.download(*access), DOWNLOAD_RETRY_SECONDS, self._reporter.warn)

    def _require_space(self, model_path: Path) -> None:
        needed = disk.needed_bytes(self._assignment, model_path)
        self._checkpoint_cache.free_space(needed)
        disk.require_space(self._folder.root, needed, "This attempt", "its home or scratch folder")

    def _write_task(
        self,
        task: TrainerTask | ExportTask | HostTask | GenerationTask,
        model_path: Path,
        meeting: Meeting | None = None,
    ) -> None:
        self._reporter.emit(Phase(phase="downloading_data"))
        self._folder.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            self._transfers.download(self._assignment.files, self._folder.root)
        except DamagedFileError as error:
            fix = "Submit it again: token files are then made anew. For a checkpoint's file, choose another checkpoint."
            raise DamagedFileError(f"A stored input is damaged. {error} {fix}") from error
        task.model_path = model_path
        if isinstance(task, TrainerTask) and (point := self._download_newest_checkpoint()):
            task.resume_step, task.best_step = point.step, self._download_best(point)
            self._saved_step = point.step
            # Cached now, since this attempt may die before it commits a checkpoint of its own.
            self._keep(point.step, self._folder.checkpoint(point.step), point.best_step)
        if meeting:
            self._trainer.rendezvous = meeting.wait_until_all_are_ready()
            self._reporter.exchange(None)
        # On a cluster, it has had no devices so far.
        if isinstance(task, TrainerTask) and task.seconds_left and not self._trainer.waiting_reason:
            task.seconds_left -= time.monotonic() - self._began_at
        self._folder.task.write_text(task.model_dump_json(indent=2))

    def _download_newest_checkpoint(self) -> ResumePoint | None:
        for point in self._assignment.checkpoints:
            if self._download(point.step, point.files):
                return point
            if self._assignment.member is not None:
                # All members must fall back together, which takes a new attempt.
                raise DamagedCheckpointError(point.step)
        return None

    def _download_best(self, point: ResumePoint) -> int | None:
        if not point.best_step or point.best_step == point.step:
            return point.best_step
        return point.best_step if point.best_files and self._download(point.best_step, point.best_files) else None

    def _download(self, step: int, files: list[SignedDownload]) -> bool:
        target = self._folder.checkpoint(step)
        try:
            downloaded = self._transfers.download(
                files, target, partial(self._checkpoint_cache.take, self._assignment.work_id, step)
            )
        except DamagedFileError as error:
            self._reporter.warn(f"The checkpoint of step {step} is damaged, and is passed over. {error}")
            shutil.rmtree(target, ignore_errors=True)
            return False
        source = "from storage" if downloaded else "from this worker's own disk"
        self._reporter.emit(Log(message=f"Took the checkpoint of step {step} {source}."))
        self._fetched_steps.append(step)
        return True

    def _run_program(self) -> Ended:
        self._reporter.emit(Phase(phase="loading"))
        self._trainer.start(
            self._assignment.secrets, on_output=lambda line: self._reporter.emit(Log(level="output", message=line))
        )
        if self._assignment.kind == "export":
            self._trainer.prefer_for_oom_kill()
        task = self._assignment.task
        if isinstance(task, TrainerTask | ExportTask | GenerationTask) and task.stall_seconds:
            program = "export" if isinstance(task, ExportTask) else "trainer"
            with watching_for_stalls(self._trainer, task.stall_seconds, self._end_stall, program):
                ended = self._follow_events()
        else:
            ended = self._follow_events()
        return ended or Ended(outcome="failed", failure=self._stall or self._death())

    def _follow_events(self) -> Ended | None:
        ended = None
        for event in self._trainer.events():
            match event.body:
                case Ended():
                    ended, self.has_progress = event.body, True
                case CheckpointSaved():
                    self._note_saved(event.body)
                case Phase(phase="loading"):
                    pass  # Reported above, since a trainer that is still importing cannot.
                case body:
                    self.has_progress |= isinstance(body, Plan)
                    self._reporter.relay(event)
        return ended

    def _note_saved(self, saved: CheckpointSaved) -> None:
        size = sum(path.stat().st_size for path in self._folder.checkpoint(saved.step).rglob("*"))
        self._uploader.offer(saved)
        self._saved_step = saved.step
        # The trainer has read by now what it started from.
        while self._fetched_steps:
            shutil.rmtree(self._folder.checkpoint(self._fetched_steps.pop()), ignore_errors=True)
        # Free space for two more checkpoints, which pile up on the disk if the store is slow.
        self._checkpoint_cache.free_space(2 * size)
        self._uploader.free_space(2 * size)

    def _end_stall(self, stall: Failure) -> None:
        self._stall = stall
        self._warn(stall.message, stall.traceback)
        self._trainer.kill()

    def _warn(self, message: str, traceback: str | None) -> None:
        self._reporter.warn(message)
        for line in filter(None, (traceback or "").splitlines()):
            self._reporter.emit(Log(level="output", message=line))

    def _death(self) -> Failure:
        """On a full disk, the trainer cannot even write why it failed."""
        if self._reporter.order == "abandon":
            return Failure(code=MEMBER_LOST, message="Another of the job's machines failed.", retry=True)
        death = self._trainer.death()
        is_full = disk.is_full(self._folder.root)
        return DISK_FULL.model_copy(update={"traceback": death.traceback}) if is_full else death
