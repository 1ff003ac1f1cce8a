"""What one attempt asks of Slurm. It is made of the operator's settings and of ids, and holds no user's text."""

import math
import shlex
import sys
from pathlib import Path

from tuneyard.common.schema import Message
from tuneyard.spec.worker import CPU
from tuneyard.workers.launchers.slurm.settings import Partition, SlurmSettings


class Batch(Message):
    settings: SlurmSettings
    name: str
    """The Slurm job name, which one worker's batch jobs share."""
    state_folder: Path
    """For what a worker's supervisors share, and remember."""
    work_id: str
    gpu_type: str | None
    """None for an export."""
    gpus: int
    """On each node."""
    machines: int = 1

    @property
    def partition(self) -> Partition:
        return self.settings.gpus[self.gpu_type] if self.gpu_type else self.settings.exports

    @property
    def interface(self) -> str | None:
        return self.settings.gpus[self.gpu_type].interface if self.gpu_type else None

    @property
    def section(self) -> str:
        """The section of the settings file that applies."""
        return f"gpus.{self.gpu_type}" if self.gpu_type else "exports"

    @property
    def time_limit(self) -> str:
        return self.partition.time_limit or self.settings.time_limit

    def options(self) -> list[str]:
        """On the command line, where they win over a user's SBATCH_ variables."""
        settings, partition = self.settings, self.partition
        cpus, ram_gib = settings.exports.cpus, settings.exports.ram_gib
        gres = settings.exports.gres and f"{settings.exports.gres}:1"
        if self.gpu_type:
            gpu = settings.gpus[self.gpu_type]
            cpus, ram_gib = gpu.cpus_per_gpu * self.gpus, (gpu.ram_gib_per_gpu or math.ceil(gpu.memory_gib)) * self.gpus
            gres = None if self.gpu_type == CPU else f"{gpu.gres}:{self.gpus}"
        named = {
            "job-name": self.name,
            "account": partition.account or settings.account,
            "qos": partition.qos or settings.qos,
            "partition": partition.partition,
            "time": self.time_limit,
            "nodes": self.machines,
            "ntasks": self.machines,
            "cpus-per-task": cpus,
            "mem": settings.ram_option == "mem" and f"{ram_gib}G",
            "mem-per-cpu": settings.ram_option == "mem-per-cpu" and f"{math.ceil(ram_gib * 1024 / cpus)}M",
            "gres": gres,
            "export": "ALL",
        }
        own = [f"--{name}={value}" for name, value in named.items() if value]
        # Slurm's own requeue would run the attempt again from its first step, in a work folder that has since changed.
        return [f"--comment={self.work_id}", *settings.sbatch, *partition.sbatch, *own, "--no-requeue"]

    def script(self, work_folder: Path) -> str:
        python = shlex.split(self.settings.python) if self.settings.python else [sys.executable]
        # -P keeps the work folder's files from being imported.
        command = shlex.join([*python, "-P", "-m", "tuneyard.workers.launchers.slurm.node", str(work_folder)])
        if self.machines > 1:
            # srun does not inherit the number of processors.
            command = f'srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 {command}'
        # A login shell, because that is where clusters define `module`.
        return "\n".join(["#!/bin/bash -l", "set -e", *self.settings.setup, f"exec {command}", ""])
