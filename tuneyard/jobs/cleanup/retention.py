"""Deleting the checkpoints, and the unfinished uploads, that nothing needs any more."""

import logging

from django.core.exceptions import ObjectDoesNotExist
from django.db import transaction

from tuneyard.data.step_plan import StepPlan
from tuneyard.jobs import kinds
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, Job, model_of
from tuneyard.jobs.models.attempts import COMMIT_MARK
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.storage.sources import Source
from tuneyard.jobs.storage.stores import open_store
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks
from tuneyard.spec.manifest import manifest_folder
from tuneyard.spec.preflight import Preflight

logger = logging.getLogger(__name__)


def request_tidying(work_id: str) -> None:
    """The flag is set after the commit.

    The caller holds a later job's lock, and locking this one now could deadlock.
    """
    transaction.on_commit(lambda: model_of(work_id).objects.filter(pk=work_id).update(is_tidy=False))
    send_to_server(tasks.TIDY, work_id)


def tidy(work_id: str) -> None:
    """Forget what is surplus, then delete its folders, and those of broken uploads."""
    if not model_of(work_id).HAS_FILES:
        return
    try:
        with states.locked(work_id) as work:
            kinds.of(work).forget_surplus(work)
            attempts = list(work.attempts.all())
    except ObjectDoesNotExist:
        return  # Deleted since, with its whole folder.
    live = {attempt.leading_id for attempt in attempts if attempt.ended_at is None}
    for attempt in attempts:
        if not (attempt.only_prepares or attempt.leader_id):
            _delete_unnamed_folders(work, attempt, is_live=attempt.id in live)
    if work.has_ended:
        _conclude(work, attempts)


def forget_old_checkpoints(job: Job) -> None:
    Checkpoint.objects.filter(pk__in=_surplus(job)).delete()
    _release_starting_weights(job)


def _conclude(work: AnyWork, attempts: list[Attempt]) -> None:
    for job_id in kinds.of(work).jobs_to_tidy(work):
        tidy(job_id)
    if all(attempt.ended_at for attempt in attempts):
        # Unless it has been resumed since it was read.
        work.row.filter(ended_at=work.ended_at).update(is_tidy=True)


def _release_starting_weights(job: Job) -> None:
    """Stop keeping the checkpoint that the job started from, once the job has ended with nothing saved."""
    if not job.has_ended or (start := job.start) is None or start.kind == "result":
        return
    if job.is_resumable or job.checkpoints.exists() or job.attempts.filter(ended_at=None).exists():
        return
    assert start.job is not None
    origin = f"{Source(start.job, start)} ({start.job_id})"
    events.log(
        job.id, f"This job was set to start from {origin}. It saved nothing, so it no longer keeps that checkpoint."
    )
    job.row.update(start_adapter=None, base_weights=None)
    request_tidying(start.job.id)


def _surplus(job: Job) -> set[str]:
    stored = list(checkpoints.newest_first(job))
    newest = stored[: job.spec.training.keep_checkpoints]
    can_go_on = job.is_resumable or not job.has_ended
    if stored and can_go_on:
        # The job fell back to an earlier step, perhaps after a passing fault. Keep the later ones: they hold more
        # training.
        newest += [item for item in stored if item.step > stored[0].step]
    # A job that can go on may fall back to any of these, and each needs the checkpoint that was best at its time.
    best = [checkpoints.best_as_of(item, stored) for item in (newest if can_go_on else newest[:1])]
    in_use = job.checkpoints.filter(checkpoints.IN_USE).only("pk")
    kept = {item.pk for item in (*newest, *best, *_kept_epochs(job, stored), *in_use) if item}
    return {item.pk for item in stored} - kept


def _kept_epochs(job: Job, stored: list[Checkpoint]) -> list[Checkpoint]:
    spec = job.spec
    if not (stored and spec.training.keep_epochs):
        return []
    plan = StepPlan(Preflight.model_validate(job.preflight).train_rows, spec)
    by_step = {item.step: item for item in reversed(stored) if plan.ends_epoch(item.step)}
    return [by_step[step] for step in sorted(by_step)[-spec.training.keep_epochs :]]


def _delete_unnamed_folders(work: AnyWork, attempt: Attempt, *, is_live: bool) -> None:
    store = open_store(work.storage.bucket)
    committed = list(attempt.checkpoints.all())
    kept = {manifest_folder(checkpoint.kind, checkpoint.step) for checkpoint in committed}
    newest = max(committed, key=lambda checkpoint: checkpoint.step, default=None)
    for folder in set(store.list_folders(attempt.prefix)) - kept:
        if not is_live or (newest and _is_left_behind(folder, newest)):
            prefix = f"{attempt.prefix}/{folder}"
            if folder in attempt.committed_folders or store.size(f"{prefix}/{COMMIT_MARK}") is None:
                store.delete_folder(prefix)
            else:
                logger.warning("Keeping %s, which was saved after the backup that the database comes from.", prefix)


def _is_left_behind(folder: str, newest: Checkpoint) -> bool:
    """A live attempt may be uploading anything newer than its last commit, or trying the best one again."""
    step = folder.removeprefix("checkpoint-")
    return step.isdigit() and int(step) < newest.step and int(step) != newest.manifest.best_step
