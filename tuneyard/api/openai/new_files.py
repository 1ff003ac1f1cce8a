"""What a file and an upload share on their way to becoming a dataset."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Literal

from django.core.files.uploadedfile import TemporaryUploadedFile
from pydantic import Field, field_validator
from rest_framework.parsers import JSONParser, MultiPartParser

from tuneyard.api.openai.base import Body, OpenAIView
from tuneyard.common.errors import FieldError
from tuneyard.common.schema import Json
from tuneyard.data.reading.validate import preview
from tuneyard.jobs.datasets.create import ReadSettings
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.models import Dataset, Storage
from tuneyard.jobs.storage.storages import default_storage, find_storage
from tuneyard.platform.models import Team
from tuneyard.spec.dataset import ReadOptions
from tuneyard.spec.fields import Name
from tuneyard.spec.worker import CPU

_ROWS_LOOKED_AT = 20


class Expiry(Body):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=3600, le=30 * 86_400)


class NewFile(Body, ReadSettings):
    purpose: str
    expires_after: Expiry | None = None
    storage: Name | None = None

    @field_validator("purpose")
    @classmethod
    def _is_supported(cls, purpose: str) -> str:
        if purpose not in (Dataset.Purpose.ROWS, Dataset.Purpose.BATCH):
            raise ValueError(
                f"The purpose '{purpose}' is not supported. Tuneyard keeps files for 'fine-tune' and 'batch'"
            )
        return purpose

    @property
    def lifetime(self) -> timedelta | None:
        return timedelta(seconds=self.expires_after.seconds) if self.expires_after else None

    def home(self, team: Team) -> Storage:
        """A job runs where its file is, so by default that is the team's first storage with GPUs near it."""
        if self.storage:
            return find_storage(team, self.storage, "storage")
        storages = team.storages.select_related("bucket").order_by("created_at")
        return max(storages, key=_devices_near, default=None) or default_storage(team, None, "storage")


def _devices_near(storage: Storage) -> tuple[bool, bool]:
    # Online or not, so that a restart cannot part a training file from its validation file.
    types = {offer.gpu_type for offer in registry.availability(storage.region_id) if offer.largest_machine}
    return bool(types - {CPU}), bool(types)


def suited_to(file: Path, read: ReadSettings, purpose: str) -> ReadSettings:
    """A file does not name its method. One for reinforcement has no replies, and would be found faulty for SFT."""
    if read.options != ReadOptions() or purpose != Dataset.Purpose.ROWS:
        return read
    start = preview(file, read.options, _ROWS_LOOKED_AT)
    if not start.records or not all(map(_ends_with_a_prompt, start.records)):
        return read
    options = ReadOptions(method="grpo", answers="optional", keep_original=True)
    return ReadSettings(options=options, skip_bad_rows=read.skip_bad_rows)


def _ends_with_a_prompt(record: Json) -> bool:
    match record:
        case {"messages": [*_, {"role": "user" | "developer" | "system" | "tool"}]}:
            return True
    return False


class MultipartView(OpenAIView):
    parser_classes = [MultiPartParser, JSONParser]

    def uploaded(self, field: str) -> TemporaryUploadedFile:
        if not isinstance(file := self.request.FILES.get(field), TemporaryUploadedFile):
            raise FieldError(
                field, f"Send the bytes as the multipart field `{field}`, as `curl -F {field}=@PATH` does."
            )
        return file

    def form(self) -> Json:
        """The other fields. The SDK writes a nested one as `expires_after[seconds]`."""
        fields: Json = {}
        for name, value in self.request.POST.items():
            *groups, last = re.findall(r"[^\[\]]+", name) or [name]
            group = fields
            for part in groups:
                if not isinstance(group := group.setdefault(part, {}), dict):
                    raise FieldError(part, f"{part} is given both as a value and as a group. Give it once.")
            group[last] = value
        return fields
