"""Deleting work, checkpoints and datasets. The rows go at once, and a server task frees the storage."""

from collections.abc import Collection

from django.db import transaction
from django.db.models import Q, QuerySet

from tuneyard.common.errors import ConflictError
from tuneyard.jobs.cleanup import retention, trash
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import (
    WORK_MODELS,
    AnyWork,
    Checkpoint,
    Dataset,
    Distillation,
    Export,
    Generation,
    Host,
    Job,
    Operation,
    Run,
    Tokenization,
    Upload,
    Work,
)
from tuneyard.jobs.storage.checkpoints import refuse_if_served
from tuneyard.jobs.sweeps import trials
from tuneyard.platform import audit
from tuneyard.platform.models import Membership

_NAMED = 3


def delete_job(actor: Membership, job_id: str) -> None:
    """With its exports, but for those that also have a source in another job."""
    _unload(job_id)
    with states.locked(job_id) as job:
        assert isinstance(job, Job)
        trials.refuse_deleting(job)
        _require_over(job)
        exports = Export.objects.filter(pk__in=job.export_sources.values("export"))
        for export in exports.select_for_update().order_by("pk"):
            _require_over(export, subject=f"Its export {export.pk}")
            if not Job.objects.filter(export_sources__export=export).exclude(pk=job.pk).exists():
                _remove(actor, export)
        _release(job.checkpoints.all(), "this job")
        datasets, starting_weights = (
            list(job.inputs.values_list("dataset", flat=True)),
            [job.start_adapter, job.base_weights],
        )
        _remove(actor, job)
        Dataset.with_deleted.filter(pk__in=datasets, status=Dataset.Status.DELETED, uses=None).delete()
        for start in filter(None, starting_weights):
            retention.request_tidying(start.work_id)


def delete_ended(actor: Membership, work_id: str) -> None:
    """An export or an evaluation, on which nothing else rests."""
    with states.locked(work_id) as work:
        _require_over(work)
        _remove(actor, work)


def refuse_result(checkpoint: Checkpoint) -> None:
    if checkpoint.kind == "result":
        raise ConflictError("This is the job's result. Delete the job to be rid of it.")


def delete_checkpoint(actor: Membership, checkpoint: Checkpoint) -> None:
    refuse_result(checkpoint)
    _unload(checkpoint.work_id)
    with states.locked(checkpoint.work_id) as job:
        _require_over(job, fix="It may need its checkpoints until then; training.keep_checkpoints limits them.")
        _release(job.checkpoints.filter(pk=checkpoint.pk), "this checkpoint")
        audit.record(actor, "checkpoint.delete", job, checkpoint=checkpoint.pk, step=checkpoint.step)
        trash.add(job.storage, checkpoint.prefix)
        checkpoint.delete()


def delete_weights(actor: Membership, job_id: str) -> None:
    """The result and every checkpoint of a job. Its history and its exports stay."""
    _unload(job_id)
    with states.locked(job_id) as job:
        _require_over(job)
        _release(job.checkpoints.all(), "this job")
        audit.record(actor, "job.delete_weights", job)
        for checkpoint in job.checkpoints.all():
            trash.add(job.storage, checkpoint.prefix)
            checkpoint.delete()


@transaction.atomic
def delete_dataset(actor: Membership | None, dataset_id: str) -> None:
    # The work is locked first, as everywhere.
    for work_id in Generation.objects.filter(outputs=dataset_id).values_list("pk", flat=True):
        with states.locked(work_id) as work:
            if not work.has_ended:
                states.cancel(work_id)
            retention.request_tidying(work_id)
    if (dataset := Dataset.objects.select_for_update().filter(pk=dataset_id).first()) is None:
        return
    jobs = Job.objects.filter(inputs__dataset=dataset).exclude(status__in=Work.ENDED).distinct()
    if users := [*jobs, *dataset.generations.exclude(status__in=Work.ENDED)]:
        raise ConflictError(f"The dataset is in use by {_names(users)}. Wait for the end, or cancel, and try again.")
    if dataset.copies.filter(size=None, status=Dataset.Status.VALIDATING).exists():
        raise ConflictError("The dataset is being copied to another storage. Try again once the copy is ready.")
    if made := dataset.distillations_from.filter(dataset__size=None, dataset__status=Dataset.Status.VALIDATING).first():
        raise ConflictError(f"A teacher is answering its prompts, for {made.dataset.name}. Wait, or stop that.")
    audit.record(actor, "dataset.delete", dataset, team=dataset.team)
    trash.add(dataset.storage, dataset.prefix)
    Upload.objects.filter(dataset_id=dataset.id).delete()
    dataset.copies.update(copied_from=None)
    dataset.generations.update(dataset=None)
    Distillation.objects.filter(dataset=dataset).delete()
    dataset.judges.all().delete()
    if not dataset.uses.update(tokenization=None):
        dataset.delete()
        return
    Tokenization.objects.filter(reading__dataset=dataset).delete()
    for reading in dataset.readings.all():
        # The problems go too, since they quote the deleted rows.
        reading.stored_report, reading.size = reading.stored_report | {"problems": []}, 0
        reading.save()
    Dataset.objects.filter(pk=dataset.pk).update(status=Dataset.Status.DELETED, size=None, failure="", made_by=None)


def _require_over(work: AnyWork, subject: str = "", fix: str = "Cancel it first.") -> None:
    subject = subject or f"The {work.called()}"
    if not work.has_ended:
        raise ConflictError(f"{subject} has not ended: its status is {work.status}. {fix}")
    if work.attempts.filter(ended_at=None).exists():
        raise ConflictError(f"{subject} is still stopping on its worker. Try again in a moment.")


def _unload(job_id: str) -> None:
    """Stop idle chat hosts that have the job's weights loaded.

    Call this before locking the job, as hosts lock first.
    """
    hosts = Host.objects.filter(base_weights__job=job_id, priority=Host.Priority.CHAT).exclude(status__in=Work.ENDED)
    for host_id in hosts.values_list("pk", flat=True):
        with states.locked(host_id) as host:
            if not host.has_ended and not Operation.objects.filter(host=host_id, ended_at=None).exists():
                states.cancel(host_id)


def _remove(actor: Membership, work: AnyWork) -> None:
    audit.record(actor, f"{work.called()}.delete", work)
    trash.add(work.storage, work.prefix)
    work.delete()


def _release(deleting: QuerySet[Checkpoint], what: str) -> None:
    """Clear references to checkpoints that are about to be deleted. Raise if anything still needs them."""
    refuse_if_served(deleting, what)
    children = Job.objects.filter(Q(start_adapter__in=deleting) | Q(base_weights__in=deleting))
    # Locked, so that a failed one cannot be resumed meanwhile.
    if needy := [job for job in children.select_for_update().order_by("pk") if _needs(job, deleting)]:
        cause = f"The weights of {what} are needed by {_names(needy)}, which started from them."
        raise ConflictError(f"{cause} Delete {'that job' if len(needy) == 1 else 'those jobs'} first.")
    exporting = Export.objects.filter(Q(sources__checkpoint__in=deleting) | Q(base_weights__in=deleting)).distinct()
    if pending := exporting.exclude(status__in=Work.ENDED):
        raise ConflictError(f"The weights of {what} are being exported as {_names(pending)}. Wait, or cancel that.")
    evaluated = Q(answerers__adapter__in=deleting) | Q(answerers__base_weights__in=deleting)
    if scoring := Generation.objects.filter(evaluated).exclude(status__in=Work.ENDED).distinct():
        raise ConflictError(f"The weights of {what} are answering rows in {_names(scoring)}. Wait, or cancel that.")
    for kind in (Job, Generation):
        if judged := kind.objects.filter(judges__weights__in=deleting).exclude(status__in=Work.ENDED).distinct():
            raise ConflictError(f"The weights of {what} are the judge of {_names(judged)}. Wait, or cancel that.")
    if readers := Job.objects.filter(run__state__in=deleting).exclude(status__in=Work.ENDED):
        raise ConflictError(f"The weights of {what} are loaded in {_names(readers)}. End that run first.")
    sampling = Operation.objects.filter(ended_at=None, weights_id__in=deleting.values("pk"))
    if sampling.exists() or Host.objects.filter(base_weights__in=deleting).exclude(status__in=Work.ENDED).exists():
        raise ConflictError(f"The weights of {what} are answering a chat or a training loop. Try again afterwards.")
    Run.objects.filter(state__in=deleting).update(state=None)
    Job.objects.filter(start_adapter__in=deleting).update(start_adapter=None)
    for model in WORK_MODELS:
        model.objects.filter(base_weights__in=deleting).update(base_weights=None)


def _needs(child: Job, deleting: QuerySet[Checkpoint]) -> bool:
    """A job needs its starting weights while it can still train, and for good if it saved an adapter on top of them."""
    lies_on_them = child.spec.tuning.is_adapter and deleting.filter(pk=child.base_weights_id or "").exists()
    return not child.has_ended or child.is_resumable or (lies_on_them and child.checkpoints.exists())


def _names(works: Collection[Work]) -> str:
    named = [f"'{work.name}' ({work.pk})" for work in list(works)[:_NAMED]]
    return ", ".join(named) + (f" and {len(works) - _NAMED} more" if len(works) > _NAMED else "")
