"""An attempt's uploads, and the commit that turns them into a checkpoint or a result."""

import os
from pathlib import Path

from tuneyard.common.errors import ConflictError, UserError
from tuneyard.jobs import kinds
from tuneyard.jobs.attempts import lifecycle, members
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Attempt, Event
from tuneyard.jobs.models.attempts import COMMIT_MARK
from tuneyard.jobs.storage.stores import open_store, worker_policy
from tuneyard.jobs.storage.stores.base import Store, finish_upload_once, part_size_for
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
from tuneyard.spec.manifest import Manifest, StoredFile, manifest_folder
from tuneyard.spec.worker import PartRequest, SignedUrl, UploadEnd, UploadStart, UploadStarted


def _target(attempt: Attempt, path: str) -> tuple[Store, str]:
    storage, key = kinds.of_id(attempt.work_id).upload_destination(attempt, path)
    return open_store(storage.bucket), key


def start_upload(attempt: Attempt, request: UploadStart) -> UploadStarted:
    store, key = _target(attempt, request.path)
    return UploadStarted(upload_id=store.start_upload(key), part_size=part_size_for(request.size))


def sign_part(attempt: Attempt, part: PartRequest) -> SignedUrl:
    members.require_completable(attempt, part.path.partition("/")[0])
    storage, key = kinds.of_id(attempt.work_id).upload_destination(attempt, part.path)
    url = open_store(storage.bucket).sign_part(key, part.upload_id, part.number, part.md5)
    return SignedUrl(url=url, policy=worker_policy(storage.bucket))


def finish_upload(attempt: Attempt, end: UploadEnd) -> None:
    finish_upload_once(*_target(attempt, end.path), end.upload_id, end.etags, end.size)


def require_stored(attempt: Attempt, folder: str, files: list[StoredFile]) -> None:
    for file in files:
        store, key = _target(attempt, f"{folder}/{file.name}")
        if (size := store.size(key)) != file.size:
            raise ConflictError(f"The storage holds {size or 0} bytes of {file.name}, which has {file.size}.")


def commit(attempt: Attempt, manifest: Manifest) -> None:
    folder = manifest_folder(manifest.kind, manifest.step)
    require_stored(attempt, folder, manifest.files)
    if _record(attempt, manifest, folder):
        # So that a database that is restored from before now can tell this folder from a broken upload.
        store, key = _target(attempt, f"{folder}/{COMMIT_MARK}")
        store.put_file(key, Path(os.devnull))


def _record(attempt: Attempt, part: Manifest, folder: str) -> bool:
    """Whether the folder is whole. It is not while another member has yet to commit its part."""
    with lifecycle.live(attempt) as attempt:
        work, leader = attempt.work, attempt.leader or attempt
        if work.checkpoints.filter(attempt=leader, kind=part.kind, step=part.step).exists():
            return True
        if (manifest := members.add_part(attempt, folder, part)) is None:
            return False
        if not manifest.files:
            raise UserError(f"The {manifest.kind} has no files.")
        stored = {"stored_manifest": manifest.model_dump(), "size": sum(file.size for file in manifest.files)}
        checkpoint = work.checkpoints.create(attempt=leader, kind=manifest.kind, step=manifest.step, **stored)
        Attempt.objects.filter(pk=leader.pk).update(committed_folders=[*leader.committed_folders, folder])
        if not work.has_ended:
            data = {"id": checkpoint.id, "kind": manifest.kind, "step": manifest.step}
            events.record(work.id, [Event(type="checkpoint", data=data)])
            kinds.of(work).on_commit(work, manifest)
            if manifest.kind == "checkpoint":
                send_to_server(tasks.TIDY, work.id)
        return True
