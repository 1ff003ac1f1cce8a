"""Checkpoints and results: their upload, their commit, and deleting the ones that are no longer needed."""

from collections.abc import Iterator

from tuneyard.jobs import attempts, events
from tuneyard.jobs.models import Attempt, Checkpoint, Event, Job
from tuneyard.jobs.stores import open_store
from tuneyard.jobs.stores.base import Store, finish_upload_once, part_size_for
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
from tuneyard.spec.errors import ConflictError
from tuneyard.spec.manifest import Manifest, StoredFile, manifest_folder
from tuneyard.spec.worker import PartRequest, UploadEnd, UploadStart, UploadStarted


def _store(job: Job) -> Store:
    return open_store(job.storage.bucket)


def start_upload(attempt: Attempt, request: UploadStart) -> UploadStarted:
    upload_id = _store(attempt.job).start_upload(f"{attempt.prefix}/{request.path}")
    return UploadStarted(upload_id=upload_id, part_size=part_size_for(request.size))


def sign_part(attempt: Attempt, part: PartRequest) -> str:
    return _store(attempt.job).sign_part(f"{attempt.prefix}/{part.path}", part.upload_id, part.number, part.md5)


def finish_upload(attempt: Attempt, end: UploadEnd) -> None:
    finish_upload_once(_store(attempt.job), f"{attempt.prefix}/{end.path}", end.upload_id, end.etags, end.size)


def commit(attempt: Attempt, manifest: Manifest) -> None:
    store = _store(attempt.job)
    folder = f"{attempt.prefix}/{manifest_folder(manifest.kind, manifest.step)}"
    for file in manifest.files:
        if (size := store.size(f"{folder}/{file.name}")) != file.size:
            raise ConflictError(f"The storage holds {size or 0} bytes of {file.name}, which has {file.size}.")
    with attempts.live(attempt) as attempt:
        checkpoint, created = Checkpoint.objects.get_or_create(
            attempt=attempt,
            kind=manifest.kind,
            step=manifest.step,
            defaults={"job": attempt.job, "stored_manifest": manifest.model_dump()},
        )
        if not created or attempt.job.has_ended:
            return
        data = {"id": checkpoint.id, "kind": manifest.kind, "step": manifest.step}
        events.record(attempt.job_id, [Event(type="checkpoint", data=data)])
        if manifest.kind == "checkpoint":
            # The cap is on failures without progress: a job of several days may outlive many machines.
            Job.objects.filter(pk=attempt.job_id).update(failure_count=0)
            send_to_server(tasks.TIDY_JOB, attempt.job_id)


def result_of(job: Job) -> Checkpoint | None:
    if job.status != Job.Status.SUCCEEDED:
        return None
    return job.checkpoints.filter(kind="result").order_by("created_at").last()


def signed_files(checkpoint: Checkpoint) -> Iterator[tuple[StoredFile, str]]:
    store, prefix = _store(checkpoint.job), checkpoint.prefix
    for file in checkpoint.manifest.files:
        yield file, store.sign_download(f"{prefix}/{file.name}", "browser", file.name.rpartition("/")[2])


def tidy(job_id: str) -> None:
    """Forget the checkpoints past the number to keep, then delete every folder that no checkpoint names."""
    job = Job.objects.get(pk=job_id)
    # By age and not by step: a job that fell back past a damaged checkpoint saves lower steps again.
    newest_first = job.checkpoints.filter(kind="checkpoint").order_by("-created_at")
    surplus = list(newest_first.values_list("pk", flat=True))[job.spec.training.keep_checkpoints :]
    Checkpoint.objects.filter(pk__in=surplus).delete()

    store = _store(job)
    for attempt in job.attempts.filter(kind="train"):
        committed = list(attempt.checkpoints.all())
        kept = {manifest_folder(checkpoint.kind, checkpoint.step) for checkpoint in committed}
        newest = max((checkpoint.step for checkpoint in committed), default=0)
        for folder in set(store.list_folders(attempt.prefix)) - kept:
            # A live attempt may be uploading anything newer than its last commit.
            step = folder.removeprefix("checkpoint-")
            if attempt.ended_at is not None or (step.isdigit() and int(step) < newest):
                store.delete_folder(f"{attempt.prefix}/{folder}")
