"""A cluster as its worker sees it: devices to offer, a scratch folder, and batch jobs that must not be left behind."""

import logging
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tuneyard.common.errors import TuneyardError
from tuneyard.common.ram import Ram
from tuneyard.spec.worker import Assignment, Device
from tuneyard.spec.workfolder import TrainerTask
from tuneyard.workers.launchers.slurm import commands
from tuneyard.workers.launchers.slurm.batch import Batch
from tuneyard.workers.launchers.slurm.queue import Queue
from tuneyard.workers.launchers.slurm.settings import SlurmSettings
from tuneyard.workers.launchers.slurm.time_limit import forget_old_timings

logger = logging.getLogger(__name__)


class Cluster:
    def __init__(self, settings: SlurmSettings, home: Path) -> None:
        self.settings = settings
        self._state_folder = home / "slurm"
        self._state_folder.mkdir(parents=True, exist_ok=True)
        forget_old_timings(self._state_folder)
        self.job_name = _job_name(self._state_folder / "job-name")
        self.folder = settings.scratch / self.job_name
        """For all that compute nodes read or write."""
        self._queue = Queue(self.job_name, self._state_folder)
        self._may_have_leftovers = threading.Event()
        # Each device that we offer stands for one GPU that we may request from Slurm.
        slots = [(name, gpu) for name, gpu in settings.gpus.items() for _ in range(gpu.devices)]
        self._devices = [
            Device(index=index, product=name, memory_gib=gpu.memory_gib, per_node=gpu.largest_job, nodes=gpu.nodes)
            for index, (name, gpu) in enumerate(slots)
        ]

    def list_devices(self, ours: set[int]) -> list[Device]:
        return self._devices

    @property
    def ram(self) -> Ram:
        """The RAM that an export may request. The login node's own RAM is never offered."""
        size = self.settings.exports.ram_gib * 2**30 if self.settings.exports.enabled else 0
        return Ram(size, size)

    @property
    def hub_environment(self) -> dict[str, str]:
        """Hugging Face's default is in the home folder, which on a cluster is too small for models."""
        if self.settings.hub_cache is None and os.environ.keys() & {"HF_HUB_CACHE", "HF_HOME"}:
            return {}
        return {"HF_HUB_CACHE": str(self.settings.hub_cache or self.folder / "hub")}

    def batch(self, work_id: str, gpu_type: str | None, gpus: int, machines: int = 1) -> Batch:
        return Batch(
            settings=self.settings,
            name=self.job_name,
            state_folder=self._state_folder,
            work_id=work_id,
            gpu_type=gpu_type,
            gpus=gpus,
            machines=machines,
        )

    def batch_for(self, assignment: Assignment) -> Batch | None:
        """None for a fetch, which only downloads."""
        task, devices = assignment.task, assignment.devices
        gpu_type = self._devices[devices[0]].product if devices else None
        machines = task.spec.resources.machines if isinstance(task, TrainerTask) else 1
        return self.batch(assignment.work_id, gpu_type, len(devices) // machines, machines) if task else None

    def watch_for_leftovers(self, folders_in_use: Callable[[], set[Path]]) -> None:
        """Cancels leftovers now and after each `expect_leftovers`, on a thread, so that no heartbeat waits."""

        def watch() -> None:
            while self._may_have_leftovers.wait():
                self._may_have_leftovers.clear()
                if not self.cancel_leftovers(folders_in_use):
                    self.expect_leftovers()
                time.sleep(self.settings.poll_seconds)

        self.expect_leftovers()
        threading.Thread(target=watch, name="leftovers", daemon=True).start()

    def expect_leftovers(self) -> None:
        """Call it when a supervisor exits. If it was killed, or Slurm was down, its batch job still exists."""
        self._may_have_leftovers.set()

    def cancel_leftovers(self, folders_in_use: Callable[[], set[Path]]) -> bool:
        """Returns whether none is left. Only the holder of the worker's home may call this."""
        try:
            listing = self._queue.listing(newer_than=time.time())
            # Read after the listing, so that a job that has just been submitted is known to be wanted.
            in_use = {folder.name for folder in folders_in_use()}
            leftovers = [job for job in listing.jobs if job.folder not in in_use]
            if live := [job.id for job in leftovers if not job.has_ended and job.state != "COMPLETING"]:
                logger.info("Cancelling the Slurm jobs that no attempt needs: %s", ", ".join(live))
                commands.run("scancel", *live)
        except (TuneyardError, OSError) as error:
            logger.warning("Could not cancel the Slurm jobs that no attempt needs: %s", error)
            return False
        # A trainer may have written there again after its folder was removed.
        for folder in self.folder.glob("attempts/*/"):
            if any(job.folder == folder.name and job.has_ended for job in leftovers):
                shutil.rmtree(folder, ignore_errors=True)
        return listing.error is None and all(job.has_ended for job in leftovers)


def _job_name(file: Path) -> str:
    """Kept in the worker's home, so that it knows its jobs again from any login node."""
    if not file.exists() or not file.read_text().strip():
        file.write_text(f"tuneyard-{secrets.token_hex(4)}\n")
    return file.read_text().strip()
