"""The files through which a supervisor on the login node and its batch job on a compute node talk.

All are made before the job is submitted, and are then written in place and opened afresh for each read. On NFS that
is the only way to see a change at once: a new name can stay hidden for a minute.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from tuneyard.common.schema import Message
from tuneyard.spec.events import Failure
from tuneyard.spec.members import Contact
from tuneyard.spec.workfolder import WorkFolder

Content = TypeVar("Content", bound=Message)


class Orders(Message):
    beat: int = 0
    """Counts up while the supervisor lives. No time is compared, since the machines' clocks may differ."""
    ranks: int
    """On each node."""
    machines: int = 1
    interface: str | None = None
    orphan_seconds: int
    job_id: str | None = None
    """When sbatch's answer is lost, a second job may be submitted. Only this one may run."""
    stop: bool = False
    kill: bool = False


class Status(Message):
    node: str
    """Where the job has begun to run."""
    contact: Contact | None = None
    signalled: bool = False
    """Slurm is ending the job."""
    exited: bool = False
    death: Failure | None = None
    """Why the trainer exited, if it did not say."""


@dataclass(frozen=True)
class MessageFile(Generic[Content]):
    """A file with one writer, that holds one message."""

    path: Path
    kind: type[Content]

    def write(self, content: Content) -> None:
        # Truncating could lose the message on a full disk, and creating could bring back a deleted file.
        with self.path.open("r+b") as file:
            file.write(content.model_dump_json().encode().ljust(os.fstat(file.fileno()).st_size))

    def read(self) -> Content | None:
        """None before the first write, and in the middle of one."""
        try:
            return self.kind.model_validate_json(self.path.read_bytes())
        except ValidationError:
            return None


class Exchange:
    def __init__(self, folder: WorkFolder) -> None:
        self._root = folder.root / "slurm"
        self.script = self._root / "job.sh"
        self.orders = MessageFile(self._root / "orders.json", Orders)
        self.output = self._root / "output.log"

    def status(self, machine: int = 0) -> MessageFile[Status]:
        return MessageFile(self._root / f"status-{machine}.json", Status)

    def samples(self, machine: int = 0) -> Path:
        """A file for each node, since NFS can lose one of two appends."""
        return self._root / f"machine-{machine}.jsonl"

    def create(self, script: str, machines: int = 1) -> None:
        self._root.mkdir()
        self.script.write_text(script)
        for path in (self.orders.path, self.output):
            path.touch()
        for machine in range(machines):
            self.status(machine).path.touch()
            self.samples(machine).touch()
