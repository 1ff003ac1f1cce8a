"""/v1/files: the team's datasets, its batches' files, and its jobs' result files."""

import json
from pathlib import Path
from typing import Literal

from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from tuneyard.api.dataset_files import download_original
from tuneyard.api.openai import result_files
from tuneyard.api.openai.base import Cursor, OpenAIView, listing, page_of, rows_after, seconds
from tuneyard.api.openai.new_files import MultipartView, NewFile, suited_to
from tuneyard.api.openai.retries import RetriedView
from tuneyard.common.errors import ConflictError
from tuneyard.common.schema import Json, parse
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.datasets.create import create_from_file
from tuneyard.jobs.models import Dataset, Job
from tuneyard.jobs.submit.drafts import why_unusable
from tuneyard.platform.web.streaming import download
from tuneyard.spec.manifest import file_sha256

_STATUSES = {"validating": "uploaded", "ready": "processed", "stored": "processed", "invalid": "error"}
_FILES_PER_PAGE = 10_000
# Few, because a result file's size is found by reading all of its job's steps.
_RESULT_FILES_PER_PAGE = 20


class FileQuery(Cursor):
    purpose: str | None = None
    order: Literal["asc", "desc"] = "desc"


def file_object(dataset: Dataset) -> Json:
    is_invalid = dataset.status == Dataset.Status.INVALID
    return {
        "id": dataset.id,
        "object": "file",
        "bytes": dataset.size or 0,
        "created_at": seconds(dataset.created_at),
        "expires_at": dataset.expires_at and seconds(dataset.expires_at),
        "filename": dataset.name,
        "purpose": dataset.purpose,
        "status": _STATUSES[dataset.status],
        "status_details": why_unusable(dataset.report) if is_invalid else None,
    }


class Files(MultipartView, RetriedView):
    def get(self, request: Request) -> HttpResponse:
        query, team = self.query(FileQuery), self.actor.team
        oldest_first = query.order == "asc"
        if query.purpose is None or query.purpose in Dataset.Purpose.values:
            files = team.datasets.filter(purpose=query.purpose) if query.purpose else team.datasets.all()
            files = files.exclude(purpose=Dataset.Purpose.BATCH_OUTPUT, size=None).select_related("reading")
            return self.page(files, file_object, _FILES_PER_PAGE, oldest_first=oldest_first)
        if query.purpose != result_files.PURPOSE:
            return listing([])
        after = query.after and result_files.job_id(query.after)
        jobs = rows_after(result_files.jobs_with_one(team), after, oldest_first=oldest_first)
        return page_of(jobs, min(query.limit or _FILES_PER_PAGE, _RESULT_FILES_PER_PAGE), result_files.file_object)

    def post(self, request: Request) -> HttpResponse:
        file, form = self.uploaded("file"), self.form()
        given, name, path = parse(NewFile, form), str(file.name), Path(file.temporary_file_path())
        storage, sha256 = given.home(self.actor.team), file_sha256(path)
        with self.idempotency_key(json.dumps([name, sha256, form])) as key:
            read = suited_to(path, given, given.purpose)
            dataset = create_from_file(
                self.actor,
                storage,
                name,
                path,
                read,
                idempotency_key=key,
                sha256=sha256,
                lifetime=given.lifetime,
                purpose=given.purpose,
            )
        return JsonResponse(file_object(dataset))


class FileView(OpenAIView):
    def find(self, id: str) -> Dataset | Job:
        if result_files.is_one(id):
            return get_object_or_404(result_files.jobs_with_one(self.actor.team), pk=result_files.job_id(id))
        return get_object_or_404(self.actor.team.datasets, pk=id)


class OneFile(FileView, RetriedView):
    def get(self, request: Request, id: str) -> HttpResponse:
        found = self.find(id)
        return JsonResponse(result_files.file_object(found) if isinstance(found, Job) else file_object(found))

    def delete(self, request: Request, id: str) -> HttpResponse:
        deletions = self.actor.team.audit_entries.filter(action="dataset.delete", subject_id=id)
        # The answer to an earlier try may have been lost.
        if not (self.try_number and deletions.exists()):
            if isinstance(found := self.find(id), Job):
                raise ConflictError(f"A result file is its job's history. Delete {found.id} on its page instead.")
            deletion.delete_dataset(self.actor, id)
        return JsonResponse({"id": id, "object": "file", "deleted": True})


class Content(FileView):
    def get(self, request: Request, id: str) -> StreamingHttpResponse:
        if isinstance(found := self.find(id), Job):
            size, chunks = result_files.content(found)
            return download(chunks, "text/csv", result_files.NAME, size)
        return download_original(found)
