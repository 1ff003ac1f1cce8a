"""How operations travel from the server to a host's supervisor, and their outcomes back. Either may be sent again."""

from pydantic import Field

from tuneyard.common.schema import Message
from tuneyard.spec.interactive import Load, Outcome, Request, Sample, Save
from tuneyard.spec.manifest import StoredFile
from tuneyard.spec.worker import SignedDownload

MAX_ANSWERS_BYTES = 256 * 2**20
LONGEST_POLL_SECONDS = 10


class Poll(Message):
    """The first one tells the server that the model is loaded."""

    after: int = Field(0, ge=0, lt=2**63)
    """The `Errand.delivery` of the last one that was received."""
    version: int = Field(0, ge=0, lt=2**63)
    """Of the last `Errands`. The server answers as soon as it has a newer one, and else after `wait_seconds`."""
    wait_seconds: float = Field(0, ge=0, le=LONGEST_POLL_SECONDS)
    stopping: bool = False
    """The host is to save its runs and stop."""


class Errand(Request):
    delivery: int
    download: list[SignedDownload] = []
    """What the operation reads from its folder."""
    upload: str | None = None
    """Where to store what it writes there."""

    @property
    def folder(self) -> str | None:
        return self.operation.folder if isinstance(self.operation, Load | Save | Sample) else None


class Errands(Message):
    version: int
    wait_seconds: float
    """How long the supervisor should wait before its next poll."""
    stall_seconds: float
    """A process that has requests and says nothing for this long has hung."""
    errands: list[Errand]
    awaited: list[str]
    """The ids of all that were delivered and are still wanted."""
    runs: list[str]
    """The runs whose adapters the process should keep."""
    may_stop: bool
    """The host was idle or was asked to stop, and every run has left it."""
    serves: bool = False
    """It keeps an endpoint warm on a GPU."""


class Answer(Message):
    id: str
    outcome: Outcome
    piece: int = Field(0, ge=0, lt=2**30)
    """Counts an operation's `Drawn` outcomes from 1."""
    files: list[StoredFile] = []
    """What was uploaded."""


class Answers(Message):
    answers: list[Answer] = []
    """A run's are in the order of its operations."""
    stopping: bool = False
    """As in `Poll`. It also ends a poll that is waiting."""


def weights_folder(checkpoint_id: str) -> str:
    """Where saved weights lie in a host's work folder."""
    return f"weights/{checkpoint_id}"
