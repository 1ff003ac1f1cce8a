"""Checkpoints and results: their upload, their commit, and finding them again."""

from collections.abc import Iterator

from django.db.models import QuerySet

from tuneyard.jobs import attempts, events
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, Event, Job
from tuneyard.jobs.stores import open_store
from tuneyard.jobs.stores.base import Store, finish_upload_once, part_size_for
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.manifest import Manifest, StoredFile, manifest_folder
from tuneyard.spec.worker import PartRequest, UploadEnd, UploadStart, UploadStarted


def _store(work: AnyWork) -> Store:
    return open_store(work.storage.bucket)


def start_upload(attempt: Attempt, request: UploadStart) -> UploadStarted:
    upload_id = _store(attempt.work).start_upload(f"{attempt.prefix}/{request.path}")
    return UploadStarted(upload_id=upload_id, part_size=part_size_for(request.size))


def sign_part(attempt: Attempt, part: PartRequest) -> str:
    return _store(attempt.work).sign_part(f"{attempt.prefix}/{part.path}", part.upload_id, part.number, part.md5)


def finish_upload(attempt: Attempt, end: UploadEnd) -> None:
    finish_upload_once(_store(attempt.work), f"{attempt.prefix}/{end.path}", end.upload_id, end.etags, end.size)


def commit(attempt: Attempt, manifest: Manifest) -> None:
    store = _store(attempt.work)
    folder = f"{attempt.prefix}/{manifest_folder(manifest.kind, manifest.step)}"
    for file in manifest.files:
        if (size := store.size(f"{folder}/{file.name}")) != file.size:
            raise ConflictError(f"The storage holds {size or 0} bytes of {file.name}, which has {file.size}.")
    with attempts.live(attempt) as attempt:
        work = attempt.work
        stored = {"stored_manifest": manifest.model_dump(), "size": sum(file.size for file in manifest.files)}
        checkpoint, created = work.checkpoints.get_or_create(
            attempt=attempt, kind=manifest.kind, step=manifest.step, defaults=stored
        )
        if not created or work.has_ended:
            return
        data = {"id": checkpoint.id, "kind": manifest.kind, "step": manifest.step}
        events.record(work.id, [Event(type="checkpoint", data=data)])
        if isinstance(work, Job):
            # Step events may skip steps. And the cap is on failures without progress: a job of several days may
            # outlive many machines.
            work.row.update(step=max(work.step, manifest.step), failure_count=0)
        if manifest.kind == "checkpoint":
            send_to_server(tasks.TIDY, work.id)


def result_of(work: AnyWork) -> Checkpoint | None:
    if work.status != work.Status.SUCCEEDED:
        return None
    return work.checkpoints.filter(kind="result").order_by("created_at").last()


def newest_first(job: Job) -> QuerySet[Checkpoint]:
    return job.checkpoints.filter(kind="checkpoint").select_related("attempt").order_by(*Checkpoint.NEWEST_FIRST)


def best_known_to(checkpoint: Checkpoint, stored: list[Checkpoint]) -> Checkpoint | None:
    """The one that had scored best when `checkpoint` was saved. `stored` is the job's, newest first."""
    best_step = checkpoint.manifest.best_step
    return next((item for item in stored[stored.index(checkpoint) :] if item.step == best_step), None)


def best_of(job: Job) -> Checkpoint | None:
    stored = list(newest_first(job))
    return best_known_to(stored[0], stored) if stored else None


def signed_files(checkpoint: Checkpoint) -> Iterator[tuple[StoredFile, str]]:
    store, prefix = _store(checkpoint.work), checkpoint.prefix
    for file in checkpoint.manifest.files:
        yield file, store.sign_download(f"{prefix}/{file.name}", "browser", file.name.rpartition("/")[2])
