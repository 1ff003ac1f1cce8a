"""What goes into a plan, and what comes out."""

from collections.abc import Set
from dataclasses import dataclass, field
from datetime import datetime
from math import inf

from tuneyard.jobs.models import GpuWork
from tuneyard.spec.worker import AttemptKind, ModelRef

CHAT, NORMAL = GpuWork.Priority.CHAT.value, GpuWork.Priority.NORMAL.value


@dataclass(frozen=True, slots=True)
class Reservation:
    """A job's place at the front: it was next, but could not start. No job of its priority may pass it any more."""

    since: datetime
    worker_id: str = ""
    """The machine that is held or cleared for it."""
    starts_by: datetime | None = None
    """When that machine was first expected to be ready. It never moves later, so bad estimates cannot add up."""
    members: tuple[str, ...] = ()
    """For a job on several machines, those that are held."""
    is_clearing: bool = False
    """Other work was preempted for it, so the devices that come free are its own."""


@dataclass(slots=True)
class QueuedJob:
    """Work that waits for GPUs."""

    id: str
    team: str
    region: str
    gpu_type: str
    gpus: int
    """On each machine."""
    model: ModelRef
    priority: int = NORMAL
    preemptible: bool = False
    attempt_kind: AttemptKind = "train"
    machines: int = 1
    is_service: bool = False
    """See `kinds.base.Kind`."""
    is_warm: bool = False
    """A host that an endpoint keeps loaded."""
    seconds: float = inf
    """How long its remaining steps are expected to take."""
    not_before: datetime | None = None
    failed_on: Set[str] = frozenset()
    """Ids of the workers on which an attempt failed. The fault may be the machine's, so others come first."""
    last_ran_on: str = ""
    """That worker may still have its checkpoint."""
    has_yielded: bool = False
    downloading_to: str = ""
    reservation: Reservation | None = None
    model_key: str = field(init=False)
    all_gpus: int = field(init=False)

    def __post_init__(self) -> None:
        self.model_key, self.all_gpus = self.model.key, self.gpus * self.machines


@dataclass(slots=True)
class QueuedExport:
    id: str
    region: str
    ram_gib: float
    model: ModelRef
    not_before: datetime | None = None
    failed_on: Set[str] = frozenset()
    needs_llama_cpp: bool = False


@dataclass(slots=True)
class Machine:
    """An online worker's devices of one type."""

    worker_id: str
    name: str
    region: str
    gpu_type: str
    most_gpus: int
    """The most that one attempt can have."""
    free: list[int]
    model_keys: Set[str] = frozenset()
    ram_gib: float = 0
    free_ram_gib: float = 0
    is_exporting: bool = False
    is_cluster: bool = False
    is_draining: bool = False
    has_llama_cpp: bool = False
    network: str = ""
    cluster_nodes: int = 1
    cluster_gpus: int = 0
    """How many a cluster may be asked for at once."""

    def most_nodes(self, gpus: int) -> int:
        """For one attempt on a cluster."""
        return min(self.cluster_nodes, self.cluster_gpus // gpus)


@dataclass(slots=True, eq=False)
class Running:
    """An attempt that has devices."""

    attempt_id: str
    team: str
    worker_id: str
    gpu_type: str
    gpus: int
    priority: int = NORMAL
    preemptible: bool = False
    seconds_run: float = 0
    seconds_left: float = inf
    has_yielded: bool = False
    """An earlier attempt at the same work was preempted."""
    is_leaving: bool = False
    """It has been told to stop."""


@dataclass(slots=True)
class Usage:
    """What one team runs, has used, and may use."""

    running: list[Running] = field(default_factory=list)
    recent_hours: float = 0
    most_gpus: int | None = None
    out_of_hours: str = ""
    """What to tell its work, once the month's GPU-hours are used up."""


@dataclass(slots=True)
class Start:
    work_id: str
    worker_id: str
    kind: AttemptKind
    devices: list[int]
    reason: str
    followers: tuple[tuple[str, list[int]], ...] = ()
    """For an attempt on several machines, the other workers' ids and devices."""


@dataclass(slots=True)
class Wait:
    work_id: str
    reason: str
    """Empty to keep the work's current reason."""
    is_blocked: bool = False
    """No free device would start it: its quota is spent, or no worker suits it."""


@dataclass(slots=True)
class Yield:
    running: Running
    reason: str


@dataclass
class Plan:
    decisions: list[Start | Wait] = field(default_factory=list)
    """One for each entry of the queue, in the order in which they were considered."""
    yields: list[Yield] = field(default_factory=list)
    reservations: dict[str, Reservation] = field(default_factory=dict)
    places: dict[str, int] = field(default_factory=dict)
