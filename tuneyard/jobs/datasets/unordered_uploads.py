"""Files that arrive in parts of any size and in any order. A store's own multipart upload takes neither."""

import hashlib
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import ConflictError, FieldError, TuneyardError
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.datasets.create import ReadSettings, check_size
from tuneyard.jobs.datasets.readings import scratch_folder
from tuneyard.jobs.datasets.uploads import UPLOAD_LIFETIME
from tuneyard.jobs.models import Dataset, Storage, UnorderedPart, UnorderedUpload
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.storage.stores.base import MAX_PARTS, read_chunks
from tuneyard.platform.models import Membership
from tuneyard.spec.manifest import file_sha256

Status = UnorderedUpload.Status

OPEN_FOR = timedelta(hours=1)
_BATCH_SIZE = 100


def start(
    actor: Membership,
    storage: Storage,
    name: str,
    size: int,
    read: ReadSettings,
    lifetime: timedelta | None,
    purpose: str,
) -> UnorderedUpload:
    check_size(size, "bytes", purpose)
    pending = actor.team.unordered_uploads.filter(status=Status.PENDING, storage__bucket__team=None)
    limits.require_storage_space(storage, size + sum(pending.values_list("size", flat=True)))
    upload = UnorderedUpload(
        team=actor.team, storage=storage, name=name, size=size, dataset_lifetime=lifetime, purpose=purpose
    )
    upload.read_settings, upload.expires_at = read.as_fields(), timezone.now() + OPEN_FOR
    upload.save()
    return upload


def dataset_of(upload: UnorderedUpload) -> Dataset | None:
    return Dataset.objects.filter(team=upload.team_id, idempotency_key=upload.id).first()


def add_part(upload: UnorderedUpload, file: Path) -> UnorderedPart:
    _require_open(upload)
    part = UnorderedPart(upload=upload, size=file.stat().st_size, sha256=file_sha256(file))
    if part.size > upload.size:
        raise FieldError("data", f"The part has {part.size:,} bytes, and the whole upload only {upload.size:,}.")
    with transaction.atomic():
        # The row comes first, so that parts which arrive together count against the limits together.
        _require_open(_locked(upload))
        sizes = dict(upload.parts.values_list("sha256", "size")) | {part.sha256: part.size}
        # Allow twice the size, since a client may replace parts.
        if sum(sizes.values()) > 2 * upload.size or upload.parts.count() >= 2 * MAX_PARTS:
            cause = f"This upload of {upload.size:,} bytes has had twice that much, or {2 * MAX_PARTS:,} parts."
            raise FieldError("data", f"{cause} Complete it, or start another with the right size.")
        part.save()
    # If the upload ends during this write, the trash deletes its folder again later.
    open_store(upload.storage.bucket).put_file(part.key, file)
    return part


def complete(upload: UnorderedUpload, part_ids: list[str], md5: str | None, keep: Callable[[Path], object]) -> None:
    """`keep` makes the joined file a dataset, with the upload's id as its idempotency key. Safe to repeat."""
    try:
        if not _is_completed(upload):
            _require_open(upload)
            with scratch_folder() as scratch:
                found = _join(_parts_in_order(upload, part_ids), joined := Path(scratch, "joined"))
                if md5 and md5.lower() != found:
                    raise FieldError("md5", f"The joined parts have the MD5 {found}. Check the order of part_ids.")
                keep(joined)
    except TuneyardError:
        # An earlier try of this request may have finished meanwhile, and taken the parts away.
        if not _is_completed(upload):
            raise
    _end(upload, Status.COMPLETED)


def _is_completed(upload: UnorderedUpload) -> bool:
    return upload.status == Status.COMPLETED or dataset_of(upload) is not None


def cancel(upload: UnorderedUpload) -> None:
    _end(upload, Status.CANCELLED)
    if upload.status == Status.COMPLETED:
        raise ConflictError("The upload is completed, so it cannot be cancelled. Delete its file instead.")


def expire(now: datetime) -> None:
    for upload in UnorderedUpload.objects.filter(status=Status.PENDING, expires_at__lte=now)[:_BATCH_SIZE]:
        _end(upload, Status.EXPIRED)
    UnorderedUpload.objects.filter(expires_at__lt=now - UPLOAD_LIFETIME).exclude(status=Status.PENDING).delete()


def _parts_in_order(upload: UnorderedUpload, part_ids: list[str]) -> list[UnorderedPart]:
    known = {part.id: part for part in upload.parts.all()}
    if unknown := [id for id in part_ids if id not in known]:
        raise FieldError("part_ids", f"This upload has no part '{unknown[0]}'. Give the ids that its parts got.")
    if len(set(part_ids)) < len(part_ids):
        raise FieldError("part_ids", "A part is listed twice. List each once, in the order of the file.")
    if (size := sum(known[id].size for id in part_ids)) != upload.size:
        cause = f"These parts have {size:,} bytes, and the upload was started with {upload.size:,}."
        raise FieldError("part_ids", f"{cause} List every part, or start an upload of the right size.")
    return [known[id] for id in part_ids]


def _join(parts: list[UnorderedPart], target: Path) -> str:
    """Returns the MD5."""
    md5 = hashlib.md5(usedforsecurity=False)
    with target.open("wb") as file:
        for part in parts:
            for chunk in read_chunks(open_store(part.upload.storage.bucket), part.key, 0, part.size):
                md5.update(chunk)
                file.write(chunk)
    return md5.hexdigest()


@transaction.atomic
def _end(upload: UnorderedUpload, status: Status) -> None:
    before = _locked(upload).status
    if before == Status.PENDING:
        trash.add(upload.storage, upload.prefix)
        upload.parts.all().delete()
    # If the dataset exists, the upload is complete, even if it was cancelled or expired meanwhile.
    upload.status = Status.COMPLETED if dataset_of(upload) else status if before == Status.PENDING else before
    upload.save(update_fields=["status"])


def _locked(upload: UnorderedUpload) -> UnorderedUpload:
    return UnorderedUpload.objects.select_for_update().get(pk=upload.pk)


def _require_open(upload: UnorderedUpload) -> None:
    is_late = upload.status == Status.PENDING and upload.expires_at <= timezone.now()
    if (status := Status.EXPIRED if is_late else upload.status) != Status.PENDING:
        raise ConflictError(f"The upload is {status}. Start a new one.", code=f"upload_{status}")
