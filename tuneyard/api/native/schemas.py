"""What the native API answers with."""

from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import ConfigDict, Field

from tuneyard.jobs import models
from tuneyard.jobs.datasets import uploads
from tuneyard.jobs.scheduling.places import queue_place
from tuneyard.spec.base import Message
from tuneyard.spec.dataset import DataReport, ReadOptions
from tuneyard.spec.events import Evaluated, Machine, RolloutGroup
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.job import HubDataset, JobSpec
from tuneyard.spec.manifest import StoredFile
from tuneyard.spec.preflight import Preflight, TokenView

Item = TypeVar("Item")


class Page(Message, Generic[Item]):
    results: list[Item]
    next: str | None


class Error(Message):
    code: str
    message: str
    fields: dict[str, str] | None = None
    """A message for each wrong field, by its dotted path."""


class ErrorReply(Message):
    error: Error


class FromRow(Message):
    @classmethod
    def copying(cls, row: object, **fields: Any) -> Self:
        """Fields that are not given are taken from the row's attributes of the same names."""
        return cls(**{name: getattr(row, name) for name in cls.model_fields if name not in fields}, **fields)


class Storage(FromRow):
    id: str
    name: str
    region: str
    bucket: str | None
    """The team's own bucket; empty on the region's store."""
    created_at: datetime

    @classmethod
    def of(cls, row: models.Storage) -> Self:
        return cls.copying(row, region=row.region_id, bucket=row.bucket.name if row.bucket.team_id else None)


class GpuOffer(FromRow):
    gpu_type: str
    memory_gib: float
    online: int
    free: int


class Region(Message):
    name: str
    has_store: bool
    gpus: list[GpuOffer]


class BaseModelChoice(Message):
    name: str
    """What to give as a job's `model`."""
    source: Literal["template", "folder"]
    note: str = ""
    defaults: dict[str, Any] = {}
    """By method, the settings that differ from a JobSpec's own defaults."""


class BuiltInDataset(FromRow):
    name: str
    hub: str
    config: str | None
    split: str
    licence: str
    note: str


class Dataset(DataReport, FromRow):
    id: str
    name: str
    status: Literal["validating", "ready", "invalid"]
    progress: float
    """Of validation, from 0 to 1."""
    storage: str
    region: str
    size: int | None
    sha256: str | None
    """Of the file as it was uploaded."""
    hub: HubDataset | None
    options: ReadOptions
    skip_bad_rows: bool
    created_at: datetime

    @classmethod
    def of(cls, row: models.Dataset) -> Self:
        place = {"storage": row.storage_id, "region": row.storage.region_id}
        return cls.copying(
            row, progress=row.validation_progress, sha256=row.sha256 or None, **place, **dict(row.report)
        )


class Upload(FromRow):
    id: str
    name: str
    size: int
    part_size: int
    """Part N is the bytes from (N - 1) × part_size. Every part but the last has this size."""
    part_count: int
    missing_parts: list[int]
    dataset: str | None
    """Set once the upload is complete."""

    @classmethod
    def of(cls, row: models.Upload) -> Self:
        dataset = uploads.dataset_of(row)
        return cls.copying(row, missing_parts=uploads.missing_parts(row), dataset=dataset and dataset.id)


class RowTokens(TokenView):
    row: int
    line: int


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


class Job(FromRow):
    id: str
    name: str
    status: Literal["validating", "queued", "running", "paused", "succeeded", "failed", "cancelled"]
    phase: str | None
    """What a running job is doing."""
    waiting_reason: str | None
    queue_place: int | None
    """From 1, among what waits for the same GPU type in the same region."""
    validation_progress: float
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
    tracker_urls: dict[str, str]
    """The job's run on `wandb` and on `swanlab`."""
    spec: JobSpec
    """With every default filled in."""
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @classmethod
    def of(cls, row: models.Job) -> Self:
        data = [
            JobData(
                dataset=item.dataset_id,
                for_evaluation=item.for_evaluation,
                rows_sha256=item.reading.sha256 if item.reading else None,
            )
            for item in row.inputs.all()
        ]
        texts = {
            name: getattr(row, name) or None for name in ("phase", "waiting_reason", "method", "early_stop_reason")
        }
        model = {"model": row.model.name, "model_revision": row.model.revision}
        start = row.start_adapter_id or row.base_weights_id
        return cls.copying(row, data=data, start_checkpoint=start, queue_place=queue_place(row), **model, **texts)


class StepMetrics(Message):
    """The other metrics of the step are further keys."""

    model_config = ConfigDict(extra="allow")

    step: int
    time: float
    """Unix seconds on the trainer's clock."""
    loss: float


class Rollouts(FromRow):
    step: int
    groups: list[RolloutGroup]


class MachineSample(Message):
    time: float
    """Unix seconds on the worker's clock."""
    host: dict[str, float] = Field(description=Machine.model_fields["host"].description)
    gpus: list[dict[str, float]] = Field(description=Machine.model_fields["gpus"].description)


class WorkEvent(Message):
    """The further keys depend on `type`."""

    model_config = ConfigDict(extra="allow")

    number: int
    time: float
    type: Literal[
        "status",
        "waiting",
        "phase",
        "log",
        "plan",
        "step",
        "score",
        "checkpoint",
        "early_stop",
        "evaluation",
        "tracker",
    ]


class Artifact(StoredFile):
    url: str
    """Signed: it needs no key, and it expires. List the files again for a new one."""


class Checkpoint(FromRow):
    id: str
    step: int
    size: int
    is_best: bool
    """With early stopping: it has scored best so far."""
    files: list[Artifact]
    created_at: datetime


class ExportedFrom(Message):
    job: str
    checkpoint: str | None
    """Null once that checkpoint has been deleted."""
    step: int
    weight: float


class Export(FromRow):
    id: str
    name: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    waiting_reason: str | None
    progress: float
    """From 0 to 1."""
    doing: str | None
    error: WorkError | None
    difference: float | None
    """Mean difference in a token's log-probability, between the export loaded afresh and its checkpoints."""
    hub_url: str | None
    sources: list[ExportedFrom]
    files: list[Artifact]
    """Empty until it has succeeded."""
    spec: ExportSpec
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @classmethod
    def of(cls, row: models.Export, files: list[Artifact]) -> Self:
        sources = [
            ExportedFrom(job=item.job_id, checkpoint=item.checkpoint_id, step=item.step, weight=item.weight)
            for item in row.sources.all()
        ]
        texts = {name: getattr(row, name) or None for name in ("waiting_reason", "doing", "hub_url")}
        return cls.copying(row, sources=sources, files=files, **texts)
