"""The trainer as its supervisor sees it, whichever launcher starts it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from tuneyard.spec.events import Event, Failure, Machine
from tuneyard.spec.members import Rendezvous
from tuneyard.spec.worker import SecretVariable, StopReason
from tuneyard.spec.workfolder import WorkFolder


class Trainer(ABC):
    """`start` and `events` belong to one thread. Any other may ask for a stop, or kill, at any moment."""

    folder: WorkFolder
    waiting_reason: str | None = None
    """Set while the trainer waits in a cluster's queue, so that its silence is not taken for a stall."""
    stop_reason: StopReason | None = None
    """Set if the launcher itself asked for the stop."""
    rendezvous: Rendezvous | None = None
    """Set it before the start, for one member of a job on several machines."""

    @abstractmethod
    def start(self, secrets: Mapping[SecretVariable, str], on_output: Callable[[str], None]) -> None: ...

    @abstractmethod
    def events(self) -> Iterator[Event]:
        """Each event as it is written, until the trainer has exited."""

    @abstractmethod
    def sampling_metrics(self, emit: Callable[[Machine], None]) -> AbstractContextManager[None]:
        """Emits samples of the machine that the trainer runs on."""

    @abstractmethod
    def prefer_for_oom_kill(self) -> None: ...

    @abstractmethod
    def request_stop(self) -> None: ...

    @abstractmethod
    def kill(self) -> None:
        """Frees the devices, also before the start and after the end."""

    @abstractmethod
    def death(self) -> Failure:
        """The failure to report if the trainer exited without an `Ended` event."""


class GrowingFile:
    """Reads the whole lines that another process, perhaps on another machine, has appended to a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0

    def new_lines(self) -> Iterator[bytes]:
        # Opened each time, since only that makes an NFS client ask the server for the file's size.
        with self._path.open("rb") as file:
            file.seek(self._position)
            # NFS can show NULs in place of bytes that have not arrived yet.
            while (line := file.readline()).endswith(b"\n") and b"\0" not in line:
                self._position += len(line)
                yield line
