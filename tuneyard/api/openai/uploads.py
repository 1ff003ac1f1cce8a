"""/v1/uploads: a large file, in parts."""

from pathlib import Path

from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from pydantic import Field
from rest_framework.request import Request

from tuneyard.api.openai.base import Body, OpenAIView, seconds
from tuneyard.api.openai.files import file_object
from tuneyard.api.openai.new_files import MultipartView, NewFile, suited_to
from tuneyard.common.schema import Json
from tuneyard.jobs.datasets import unordered_uploads
from tuneyard.jobs.datasets.create import ReadSettings, create_from_file
from tuneyard.jobs.models import UnorderedUpload
from tuneyard.spec.fields import Name


class NewUpload(NewFile):
    bytes: int = Field(ge=1, lt=2**63)
    filename: Name
    mime_type: str = ""
    """The content decides the kind of file."""


class Completion(Body):
    part_ids: list[Name] = Field(min_length=1)
    md5: str | None = Field(None, pattern=r"^[0-9a-fA-F]{32}$")


def _upload_object(upload: UnorderedUpload) -> Json:
    dataset = unordered_uploads.dataset_of(upload)
    return {
        "id": upload.id,
        "object": "upload",
        "bytes": upload.size,
        "created_at": seconds(upload.created_at),
        "expires_at": seconds(upload.expires_at),
        "filename": upload.name,
        "purpose": upload.purpose,
        "status": upload.status,
        "file": dataset and file_object(dataset),
    }


class Uploads(OpenAIView):
    def post(self, request: Request) -> HttpResponse:
        """A try whose answer was lost leaves an empty upload, which is in no list and expires."""
        given = self.body(NewUpload)
        storage = given.home(self.actor.team)
        upload = unordered_uploads.start(
            self.actor, storage, given.filename, given.bytes, given, given.lifetime, given.purpose
        )
        return JsonResponse(_upload_object(upload))


class UploadView(OpenAIView):
    def find(self, id: str) -> UnorderedUpload:
        return get_object_or_404(self.actor.team.unordered_uploads.select_related("storage__bucket"), pk=id)


class Parts(UploadView, MultipartView):
    def post(self, request: Request, id: str) -> HttpResponse:
        part = unordered_uploads.add_part(self.find(id), Path(self.uploaded("data").temporary_file_path()))
        return JsonResponse(
            {"id": part.id, "object": "upload.part", "created_at": seconds(part.created_at), "upload_id": id}
        )


class Complete(UploadView):
    def post(self, request: Request, id: str) -> HttpResponse:
        upload, given = self.find(id), self.body(Completion)

        def keep(file: Path) -> None:
            read, lifetime = (
                suited_to(file, ReadSettings(**upload.read_settings), upload.purpose),
                upload.dataset_lifetime,
            )
            create_from_file(
                self.actor,
                upload.storage,
                upload.name,
                file,
                read,
                idempotency_key=id,
                lifetime=lifetime,
                purpose=upload.purpose,
            )

        unordered_uploads.complete(upload, given.part_ids, given.md5, keep)
        return JsonResponse(_upload_object(upload))


class Cancel(UploadView):
    def post(self, request: Request, id: str) -> HttpResponse:
        unordered_uploads.cancel(upload := self.find(id))
        return JsonResponse(_upload_object(upload))
