"""The native API's answers, made from rows. `spec.api` has the shapes that the Python client shares."""

from typing import Any, Generic, Self, TypeVar

from pydantic import ConfigDict, Field

from tuneyard.common.schema import Message
from tuneyard.jobs import models
from tuneyard.jobs.datasets import uploads
from tuneyard.jobs.distillation import describe
from tuneyard.spec import api
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.events import Machine, RolloutGroup
from tuneyard.spec.export import ExportSpec
from tuneyard.spec.job import HubDataset, JobSpec
from tuneyard.spec.preflight import TokenView
from tuneyard.spec.run import RunSpec

Item = TypeVar("Item")


class Page(Message, Generic[Item]):
    # For each `Page[X]`, pydantic would search the whole stack for source code. That took seconds of a server's start.
    model_config = ConfigDict(use_attribute_docstrings=False)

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


def _null_if_empty(row: object, *names: str) -> dict[str, str | None]:
    return {name: getattr(row, name) or None for name in names}


class Storage(api.Storage, FromRow):
    @classmethod
    def of(cls, row: models.Storage) -> Self:
        return cls.copying(row, region=row.region_id, bucket=row.bucket.name if row.bucket.team_id else None)


class BuiltInDataset(FromRow):
    name: str
    hub: str
    config: str | None
    split: str
    licence: str
    note: str


class Dataset(api.Dataset, FromRow):
    hub: HubDataset | None  # type: ignore[assignment]
    options: ReadOptions  # type: ignore[assignment]

    @classmethod
    def of(cls, row: models.Dataset) -> Self:
        place = {"storage": row.storage_id, "region": row.storage.region_id}
        share, reason = describe.progress_of(row)
        making = {"validation_progress": share, "waiting_reason": reason or None, "origin": describe.origin_of(row)}
        return cls.copying(row, **_null_if_empty(row, "sha256", "url"), **making, **place, **dict(row.report))


class Upload(api.Upload, FromRow):
    @classmethod
    def of(cls, row: models.Upload) -> Self:
        dataset = uploads.dataset_of(row)
        return cls.copying(row, missing_parts=uploads.missing_parts(row), dataset=dataset and dataset.id)


class RowTokens(TokenView):
    row: int
    line: int


class Job(api.Job, FromRow):
    spec: JobSpec | RunSpec  # type: ignore[assignment]
    """With every default filled in."""

    @classmethod
    def of(cls, row: models.Job, queue_place: int | None) -> Self:
        data = [
            api.JobData(
                dataset=item.dataset_id,
                for_evaluation=item.for_evaluation,
                rows_sha256=item.reading.sha256 if item.reading else None,
            )
            for item in row.inputs.all()
        ]
        return cls.copying(
            row,
            data=data,
            model=row.model.name,
            model_revision=row.model.revision,
            start_checkpoint=row.start_adapter_id or row.base_weights_id,
            base_weights=row.base_weights_id,
            queue_place=queue_place,
            **_null_if_empty(row, "phase", "waiting_reason", "method", "early_stop_reason"),
        )


class Rollouts(FromRow):
    step: int
    groups: list[RolloutGroup]


class MachineSample(Message):
    time: float
    """Unix seconds on the worker's clock."""
    host: dict[str, float] = Field(description=Machine.model_fields["host"].description)
    gpus: list[dict[str, float]] = Field(description=Machine.model_fields["gpus"].description)


class Checkpoint(api.Checkpoint, FromRow):
    @classmethod
    def of(cls, row: models.Checkpoint, is_best: bool, files: list[api.Artifact]) -> Self:
        return cls.copying(row, is_best=is_best, files=files, **_null_if_empty(row, "name", "purpose"))


class Export(api.Export, FromRow):
    spec: ExportSpec  # type: ignore[assignment]

    @classmethod
    def of(cls, row: models.Export, files: list[api.Artifact]) -> Self:
        sources = [
            api.ExportedFrom(job=item.job_id, checkpoint=item.checkpoint_id, step=item.step, weight=item.weight)
            for item in row.sources.all()
        ]
        texts = _null_if_empty(row, "waiting_reason", "doing", "hub_url")
        return cls.copying(row, sources=sources, files=files, **texts)
