"""The protocol between workers and the server."""

from typing import Annotated, Literal

from pydantic import Field

from tuneyard.common.addresses import AddressPolicy
from tuneyard.common.schema import Message
from tuneyard.spec.events import Event, Failure
from tuneyard.spec.export import ExportTask
from tuneyard.spec.fields import Name
from tuneyard.spec.generation import BatchTask, EvaluationTask
from tuneyard.spec.interactive import HostTask
from tuneyard.spec.manifest import Manifest, RelativePath, StoredFile
from tuneyard.spec.members import Contact
from tuneyard.spec.workfolder import TrainerTask

WORKER_API = "/api/worker/v1"
CPU = "CPU"

AttemptKind = Literal["fetch", "train", "export", "host", "generate"]
Order = Literal["cancel", "pause", "yield", "abandon"]
"""`abandon`: another member has failed, so end the trainer and store what it had saved."""
Launcher = Literal["local", "slurm"]
StopReason = Literal["worker_stopped", "time_limit", "preempted", "idle"]
SecretVariable = Literal["WANDB_API_KEY", "SWANLAB_API_KEY", "MLFLOW_KEY", "HF_TOKEN", "JUDGE_KEYS"]


class Device(Message):
    """A GPU, or one slot of a CPU worker."""

    index: int
    product: Name
    """The name that the driver gives, or `CPU`."""
    memory_gib: float = Field(gt=0, allow_inf_nan=False)
    occupied: bool = False
    """In use by a process that is not ours."""
    per_node: int | None = Field(None, ge=1)
    """On a cluster, where a device is a right to ask for one: the most of this product that one attempt can have."""
    nodes: int = Field(1, ge=1)
    """On a cluster: the most nodes that one attempt can have."""
    fault: str | None = Field(None, max_length=1000)
    """Why no job can use it, and the fix."""


class TorchFindings(Message):
    """What a worker learns from the PyTorch that its trainers would import."""

    version: str
    cuda: str | None
    """The version that it was built for."""
    error: str | None = None
    """The error that starting CUDA gave."""
    architectures: list[str] = []
    """The GPU architectures that it has kernels for, such as `sm_90`."""
    devices: list[Device] = []
    """The devices that a plugin, such as Ascend's, reports."""


class ModelRef(Message):
    source: Literal["hub", "folder"]
    name: Name
    revision: Name
    """A hub commit, or a fingerprint of a folder's files."""

    @property
    def key(self) -> str:
        return f"{self.source}:{self.name}@{self.revision}"


class WorkerState(Message):
    instance: Name
    """Differs for every start, so that two machines cannot share a name unnoticed."""
    devices: list[Device]
    models: list[ModelRef]
    """The models whose weights are on this machine."""
    ram_gib: float = Field(0, ge=0, allow_inf_nan=False)
    free_ram_gib: float = Field(0, ge=0, allow_inf_nan=False)
    has_llama_cpp: bool = False
    """Which a GGUF export needs."""
    running: list[str] = []
    """Attempts whose supervisor is alive."""
    kept: list[Name] = []
    """Jobs of which this machine keeps a checkpoint."""
    stopping: bool = False


class Registration(WorkerState):
    name: Name
    region: Name | None = None
    launcher: Launcher = "local"
    network: Name | None = None
    """Workers that name the same one can train a job together."""


class WorkerReply(Message):
    worker_id: str
    heartbeat_seconds: float
    assignments: list[str] = []
    """Attempts to accept. The same ids are sent through the broker, which is only quicker."""
    unknown_models: list[ModelRef] = []
    """Folder models whose tokenizer and config the server wants."""
    stale: list[str] = []
    """The attempts in `WorkerState.running` that have ended. Their processes must go before a device is reused."""
    forget: list[str] = []
    """The jobs in `WorkerState.kept` that will not continue from this machine's checkpoint."""


class SignedDownload(StoredFile):
    ticket: str
    """Trade it for a signed URL, as often as needed while the attempt lives."""


class ResumePoint(Message):
    step: int
    files: list[SignedDownload]
    best_step: int | None = None
    best_files: list[SignedDownload] = []
    """The weights of that step, where it is an earlier one and is in storage."""


class OtherModel(Message):
    """One beside the work's own, with the same rules of access."""

    model: ModelRef
    is_restricted: bool
    hub_token: str | None = None


class Assignment(Message):
    """Everything that a supervisor needs. It holds secrets, so it travels by pipe and is never written to disk."""

    attempt_id: str
    kind: AttemptKind
    token: str
    heartbeat_seconds: float
    devices: list[int]
    member: int | None = None
    """Its place from 0, in an attempt that has a supervisor on each of several machines."""
    work_id: str
    """The job's, the export's, the host's or the generation's."""
    model: ModelRef
    model_is_restricted: bool
    """Gated or private, so that being in the cache gives no right to use it."""
    hub_token: str | None = None
    """The token for downloading that model."""
    judges: dict[str, OtherModel] = {}
    """The base models of the task's judges."""
    task: (
        Annotated[TrainerTask | ExportTask | HostTask | EvaluationTask | BatchTask, Field(discriminator="kind")] | None
    ) = None
    """None for a fetch. The worker fills in what only it knows: the model's path, and the checkpoint to resume from."""
    files: list[SignedDownload] = []
    """What the task names, by their paths in the work folder."""
    checkpoints: list[ResumePoint] = []
    """The highest step first."""
    secrets: dict[SecretVariable, str] = {}
    """For the environment of the trainer's program."""


class Report(Message):
    """Renews the attempt's lease."""

    events: list[Event] = []
    waiting_reason: str | None = Field(None, max_length=1000)
    """While a cluster has not given the attempt its devices. Its job is queued until a report comes without one."""
    devices_released: bool = False
    contact: Contact | None = None
    """A member's, until its trainer starts."""


class ReportReply(Message):
    order: Order | None = None
    members: list[Contact] = []
    """For a report with a contact: everyone's, once all have given one."""


class Finish(Message):
    outcome: Literal["succeeded", "stopped", "failed"]
    failure: Failure | None = None
    reason: StopReason | None = None
    """Why the attempt stopped, if the server did not order it."""
    is_abrupt: bool = False
    """Whatever the outcome, its trainer failed or was killed. Other members would wait for it in a collective."""


class DownloadRequest(Message):
    ticket: str


class SignedUrl(Message):
    url: str
    """Relative to the server's address when the storage is a folder on the server."""
    policy: AddressPolicy | None = None
    """Where the worker may connect, when a user supplied the address."""


class UploadStart(Message):
    path: RelativePath
    """Under the attempt's own prefix."""
    size: int = Field(ge=0)


class UploadStarted(Message):
    upload_id: str
    part_size: int


UploadId = Annotated[str, Field(min_length=1, max_length=2000)]


class PartRequest(Message):
    path: RelativePath
    upload_id: UploadId
    number: int = Field(ge=1, le=10_000)
    md5: str = Field(max_length=24)
    """Base64. It is signed into the URL, so the store refuses a part that was damaged on the way."""


class UploadEnd(UploadStart):
    upload_id: UploadId
    etags: list[str] = Field(min_length=1, max_length=10_000)


class Commit(Message):
    manifest: Manifest
