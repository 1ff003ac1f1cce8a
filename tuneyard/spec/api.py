"""What the REST API answers with, as far as the Python client reads it.

Settings are plain dicts here and choices are `Growing`, so that a client goes on working when a later server has more.
"""

from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict

from tuneyard.common.schema import Message
from tuneyard.spec.dataset import DataReport
from tuneyard.spec.distillation import Yield
from tuneyard.spec.evaluation import Difference, ModelScores
from tuneyard.spec.events import Evaluated
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.spec.manifest import StoredFile
from tuneyard.spec.preflight import Preflight
from tuneyard.spec.replies import Growing
from tuneyard.spec.statuses import JobStatus


class Identity(Message):
    user: str
    team: str
    team_id: str
    role: str
    can_change: bool
    """False for a viewer, and for a read-only key."""


class Storage(Message):
    id: str
    name: str
    region: str
    bucket: str | None
    """The team's own bucket; null on the region's store."""
    created_at: datetime


class GpuOffer(Message):
    gpu_type: str
    memory_gib: float
    online: int
    free: int
    largest_machine: int
    """What `gpus: all` comes to."""


class Region(Message):
    name: str
    has_store: bool
    gpus: list[GpuOffer]
    default_gpu_type: str | None
    """For a job that names none."""


class BaseModelChoice(Message):
    name: str
    """What to give as a job's `model`."""
    source: Growing[Literal["template", "folder"]]
    note: str = ""
    licence: str = ""
    """A template's. It applies to whatever is tuned from the model."""
    defaults: dict[str, Any] = {}
    """By method, the settings that differ from a JobSpec's own defaults."""


class Origin(Yield):
    """Of a dataset that a teacher writes."""

    teacher: str
    """With its checkpoint, its revision or its server."""
    source_name: str
    source_sha256: str
    spec: dict[str, Any]
    price: float | None
    """Of the tokens so far, at the prices in `spec`."""


class Dataset(DataReport):
    id: str
    name: str
    status: Growing[Literal["validating", "ready", "invalid", "stored"]]
    """A batch's file is `stored`, and is not read as rows."""
    validation_progress: float
    """From 0 to 1."""
    waiting_reason: str | None = None
    """While it is `validating`, and is not being read."""
    storage: str
    region: str
    size: int | None
    sha256: str | None
    """Of the file as it was uploaded."""
    hub: dict[str, Any] | None
    hub_revision: str = ""
    """The commit that was fetched, or the hash of the rows from an operator's folder. Empty until then."""
    url: str | None = None
    """Where it was imported from. Of an https address, only the host and the file's name."""
    options: dict[str, Any]
    skip_bad_rows: bool
    created_at: datetime
    expires_at: datetime | None
    """When it will be deleted, for a file that came through the OpenAI API with `expires_after`."""
    origin: Origin | None = None


class Upload(Message):
    id: str
    name: str
    size: int
    part_size: int
    """Part N is the bytes from (N - 1) × part_size. Every part but the last has this size."""
    part_count: int
    missing_parts: list[int]
    dataset: str | None
    """Set once the upload is complete."""


class WorkError(Message):
    code: str
    message: str
    traceback: str | None = None
    resumable: bool = False
    """Whether resuming the job tries again, from its last checkpoint."""


class JobData(Message):
    dataset: str
    for_evaluation: bool
    rows_sha256: str | None
    """Of the canonical rows that the job is pinned to."""


class Job(Message):
    id: str
    name: str
    status: Growing[JobStatus]
    phase: str | None
    """What a running job is doing."""
    waiting_reason: str | None
    queue_place: int | None
    """From 1, among what waits for the same GPU type in the same region."""
    validation_progress: float
    """From 0 to 1."""
    method: str | None
    model: str
    model_revision: str
    data: list[JobData]
    step: int
    total_steps: int | None
    seconds_left: float | None
    latest_metrics: dict[str, float]
    error: WorkError | None
    preflight: Preflight | None
    evaluation: Evaluated | None
    """The verdict."""
    early_stop_reason: str | None
    """Why it ended before `total_steps`: its held-out score stopped improving, or GRPO's signal ran out."""
    start_checkpoint: str | None
    """What `start_from` was pinned to."""
    base_weights: str | None
    """The fully tuned checkpoint or result that stands in for the model's own weights."""
    tracker_urls: dict[str, str]
    """The job's run on `wandb`, `swanlab` and `mlflow`."""
    spec: dict[str, Any]
    """With every default filled in."""
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class StepMetrics(Message):
    """The other metrics of the step are further keys."""

    model_config = ConfigDict(extra="allow")

    step: int
    time: float
    """Unix seconds on the trainer's clock."""
    loss: float


class WorkEvent(Message):
    """The further keys depend on `type`."""

    model_config = ConfigDict(extra="allow")

    number: int
    time: float
    type: str
    """`status`, `waiting`, `phase`, `log`, `plan`, `step`, `score`, `checkpoint`, `early_stop`, `evaluation` or
    `tracker`. Pass over any other."""

    @property
    def data(self) -> dict[str, Any]:
        return self.model_extra or {}


class Artifact(StoredFile):
    url: str
    """Signed: it needs no key, and it expires. List the files again for a new one."""


class Checkpoint(Message):
    id: str
    step: int
    size: int
    is_best: bool
    """With early stopping: it has scored best so far."""
    name: str | None
    """What a training loop saved it as."""
    purpose: str | None
    """Of such a save: `state` has the optimizer too, and `sampler` only the weights."""
    files: list[Artifact]
    created_at: datetime


class EvaluatedModel(Message):
    model: str
    """As it was given."""
    name: str
    job: str | None
    """Null for a base model, and once the job has been deleted."""


class ModelResult(ModelScores, EvaluatedModel):
    pass


class Evaluation(Message):
    id: str
    name: str
    status: Growing[Literal["validating", "queued", "running", "succeeded", "failed", "cancelled"]]
    waiting_reason: str | None
    progress: float
    """From 0 to 1: of the check while it is `validating`, and then of the replies."""
    doing: str | None
    error: WorkError | None
    models: list[EvaluatedModel]
    dataset_name: str
    summary: str | None
    """The result in one sentence."""
    certainty: str | None
    """Whether the best model's lead is more than chance."""
    notes: list[str]
    """Which rows were left out, and whatever else could mislead."""
    metric: str | None
    """The score that ranks the models. Higher is better, except for `loss` and `loss_per_character`."""
    rows: int | None
    """How many the scores are of. They are the same for every model."""
    results: list[ModelResult]
    """In the order of `models`. Empty until it has succeeded."""
    differences: list[Difference]
    """In `metric`, for each pair of models. Empty where the loss cannot rank them, as `notes` then says."""
    spec: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class ExportedFrom(Message):
    job: str
    checkpoint: str | None
    """Null once that checkpoint has been deleted."""
    step: int
    weight: float


class Export(Message):
    id: str
    name: str
    status: Growing[Literal["queued", "running", "succeeded", "failed", "cancelled"]]
    waiting_reason: str | None
    progress: float
    """From 0 to 1."""
    doing: str | None
    error: WorkError | None
    difference: float | None
    """Mean difference in a token's log-probability, between the export loaded afresh and its checkpoints."""
    score: QuantizedScore | None = None
    """For GGUF: the job's task, before and after quantising. Where it was not scored, `notes` says why."""
    notes: list[str] = []
    """What the check found that is worth knowing before the files are used."""
    hub_url: str | None
    sources: list[ExportedFrom]
    files: list[Artifact]
    """Empty until it has succeeded."""
    spec: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
