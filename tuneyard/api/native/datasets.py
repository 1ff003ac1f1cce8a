"""Datasets: creating them, choosing how they are read, and looking at their rows."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from django.http import HttpResponse, HttpResponseRedirect, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import PolymorphicProxySerializer
from pydantic import BeforeValidator, Field
from rest_framework.parsers import JSONParser, MultiPartParser
from rest_framework.request import Request

from tuneyard.api.base import reply
from tuneyard.api.dataset_files import download_original
from tuneyard.api.native import schemas
from tuneyard.api.native.base import TeamView, whole_list
from tuneyard.api.native.openapi import BYTES, paged_route, route
from tuneyard.api.native.work import IDEMPOTENCY_KEY
from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Message, Settings, parse
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.datasets import catalog, create, imports, rows
from tuneyard.jobs.distillation import cost, submit
from tuneyard.jobs.models import Dataset, Storage
from tuneyard.jobs.storage.storages import default_storage, find_storage
from tuneyard.jobs.submit import previews
from tuneyard.spec.dataset import DataPreview, ReadOptions
from tuneyard.spec.distillation import Cost, DistillationSpec, Resumption
from tuneyard.spec.fields import Name
from tuneyard.spec.job import HubDataset


def _from_json_text(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class DatasetFile(create.ReadSettings):
    file: Any = Field(json_schema_extra={"type": "string", "format": "binary"})
    storage: Name | None = None
    """Default: the team's first storage."""
    name: Name | None = None
    """Default: the file's name."""
    options: Annotated[ReadOptions, BeforeValidator(_from_json_text)] = ReadOptions()
    """As JSON text."""


class DatasetFromHub(HubDataset, create.ReadSettings):
    storage: Name | None = None


class DatasetFromUrl(create.ReadSettings):
    url: str = Field(max_length=8000)
    """An object or a folder in one of the team's own buckets, as s3://BUCKET/KEY, or an https address."""
    storage: Name | None = None
    """Default: the storage on that bucket, or else the team's first."""
    name: Name | None = None
    """Default: the file's name."""


class DatasetFromTeacher(Settings):
    generate: DistillationSpec


_SOURCES: list[Any] = [DatasetFromHub, DatasetFromTeacher, DatasetFromUrl]
_DATASET_SOURCES = PolymorphicProxySerializer("DatasetSource", _SOURCES, None)


class DatasetCopy(create.ReadSettings):
    """What is left out is as in the original."""

    storage: Name


class DatasetQuery(Message):
    sha256: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """Only the datasets whose file has this hash."""


def _changed(dataset: Dataset, given: create.ReadSettings) -> create.ReadSettings:
    current = {"options": dataset.options, "skip_bad_rows": dataset.skip_bad_rows}
    return parse(create.ReadSettings, current | given.model_dump(exclude_unset=True, include=set(current)))


@contextmanager
def _under_generate() -> Iterator[None]:
    """The checks of a distillation name its fields without their place in the request."""
    try:
        yield
    except FieldError as error:
        error.fields = {f"generate.{name}": text for name, text in error.fields.items()}
        raise


class StoringView(TeamView):
    def storage(self, storage_id: str | None) -> Storage:
        team = self.actor.team
        return find_storage(team, storage_id, "storage") if storage_id else default_storage(team, None, "storage")


class Datasets(StoringView):
    parser_classes = [MultiPartParser, JSONParser]

    @paged_route("list_datasets", schemas.Dataset, query=DatasetQuery)
    def get(self, request: Request) -> HttpResponse:
        """The team's datasets, newest first."""
        datasets, sha256 = (
            self.actor.team.datasets.select_related("storage", "reading", "distillation", "made_by"),
            self.query(DatasetQuery).sha256,
        )
        return self.page(datasets.filter(sha256=sha256) if sha256 else datasets, schemas.Dataset.of)

    @route(
        "create_dataset",
        {201: schemas.Dataset},
        request={"multipart/form-data": DatasetFile, "application/json": _DATASET_SOURCES},
        parameters=[IDEMPOTENCY_KEY],
    )
    def post(self, request: Request) -> HttpResponse:
        """Add one from a file, a URL, Hugging Face or a teacher. Poll it while it is `validating`."""
        key = request.headers.get(IDEMPOTENCY_KEY.name, "")
        if "file" in request.FILES:
            given = self.body(DatasetFile)
            name, path = given.name or given.file.name, Path(given.file.temporary_file_path())
            dataset = create.create_from_file(self.actor, self.storage(given.storage), name, path, given)
        elif isinstance(request.data, dict) and "hub" in request.data:
            source = self.body(DatasetFromHub)
            dataset = create.hub_dataset(self.actor, self.storage(source.storage), source, source, "hub")
            if dataset._state.adding:
                create.begin_validation(dataset)
        elif isinstance(request.data, dict) and "generate" in request.data:
            with _under_generate():
                dataset = submit.submit_distillation(self.actor, self.body(DatasetFromTeacher).generate, key)
        elif isinstance(request.data, dict) and "url" in request.data:
            asked = self.body(DatasetFromUrl)
            storage = self.storage(asked.storage) if asked.storage else None
            dataset = imports.begin_import(self.actor, asked.url, storage, asked.name, asked, key)
        else:
            raise FieldError("file", "Send the data as the multipart field `file`, as `curl -F file=@PATH` does.")
        return reply(schemas.Dataset.of(dataset), 201)


class Estimate(TeamView):
    changes_nothing = True

    @route("estimate_dataset", Cost, request=DatasetFromTeacher)
    def post(self, request: Request) -> HttpResponse:
        """What a teacher's dataset would cost. The teacher is not asked."""
        with _under_generate():
            return reply(cost.estimate(self.actor, self.body(DatasetFromTeacher).generate))


class BuiltInDatasets(TeamView):
    @route("list_built_in_datasets", schemas.Page[schemas.BuiltInDataset])
    def get(self, request: Request) -> HttpResponse:
        """Public datasets that a job can name directly, with their licences."""
        return whole_list(schemas.BuiltInDataset.copying(item) for item in catalog.BUILT_IN)


class DatasetView(StoringView):
    @property
    def dataset(self) -> Dataset:
        return get_object_or_404(self.actor.team.datasets, pk=self.kwargs["id"])


class DatasetDetail(DatasetView):
    @route("get_dataset", schemas.Dataset)
    def get(self, request: Request, id: str) -> HttpResponse:
        """The dataset's status, and its first problems by line."""
        return reply(schemas.Dataset.of(self.dataset))

    @route("update_dataset", schemas.Dataset, request=create.ReadSettings)
    def patch(self, request: Request, id: str) -> HttpResponse:
        """Read the file again under other options, or go on without its bad rows. Submitted jobs are not affected."""
        dataset, given = self.dataset, self.body(create.ReadSettings)
        return reply(schemas.Dataset.of(create.read_again(dataset, _changed(dataset, given))))

    @route("delete_dataset", {204: None})
    def delete(self, request: Request, id: str) -> HttpResponse:
        """Delete the file and all that was made from it. Jobs that have ended keep its name and its hash."""
        deletion.delete_dataset(self.actor, self.dataset.id)
        return reply()


class Download(DatasetView):
    @route("download_dataset", BYTES)
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        """The file, as it was uploaded or as its teacher wrote it."""
        return download_original(self.dataset)


class Stop(DatasetView):
    @route("stop_dataset", schemas.Dataset, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Ask the teacher no more, and make the dataset from the replies so far."""
        return reply(schemas.Dataset.of(submit.stop(self.actor, self.dataset)))


class Resume(DatasetView):
    @route("resume_dataset", schemas.Dataset, request=Resumption)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Go on with a teacher's dataset, or a batch's output, that has failed. No saved reply is asked for again."""
        return reply(schemas.Dataset.of(submit.resume(self.actor, self.dataset, self.body(Resumption))))


class Preview(DatasetView):
    changes_nothing = True

    @route("preview_dataset", DataPreview, request=ReadOptions)
    def post(self, request: Request, id: str) -> HttpResponse:
        """How the first rows would read under these options."""
        return reply(rows.preview_with(self.dataset, self.body(ReadOptions)))


class Problems(DatasetView):
    @route("download_problems", {302: None})
    def get(self, request: Request, id: str) -> HttpResponse:
        """Redirects to the full report: one JSON problem a line."""
        return HttpResponseRedirect(rows.problems_url(self.dataset))


class Tokens(DatasetView):
    @route("view_tokens", schemas.RowTokens, query=previews.TokenQuery)
    def get(self, request: Request, id: str) -> HttpResponse:
        """One row as a model will see it: what is trained, and what is past the length limit."""
        viewed = previews.view_tokens(self.actor, self.dataset, self.query(previews.TokenQuery))
        return reply(schemas.RowTokens(row=viewed.row.number, line=viewed.row.line, **dict(viewed.view)))


class Copy(DatasetView):
    @route("copy_dataset", {201: schemas.Dataset}, request=DatasetCopy)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Copy the dataset: to a storage in another region, or to have it read in a second way."""
        dataset, given = self.dataset, self.body(DatasetCopy)
        copy = create.copy_to(self.actor, dataset, self.storage(given.storage), _changed(dataset, given))
        return reply(schemas.Dataset.of(copy), 201)


class Refresh(DatasetView):
    @route("refresh_dataset", {201: schemas.Dataset}, request=None)
    def post(self, request: Request, id: str) -> HttpResponse:
        """Fetch a Hugging Face dataset again, as a new dataset. Jobs that name it by its hub id then get that one."""
        return reply(schemas.Dataset.of(create.refresh(self.actor, self.dataset)), 201)
