"""What runs have saved: listing it, committing it, and letting it go."""

from datetime import datetime, timedelta

from django.db.models import Q, QuerySet
from django.utils import timezone

from tuneyard.common.errors import UserError
from tuneyard.jobs.cleanup import trash
from tuneyard.jobs.history import events
from tuneyard.jobs.interactive import operations
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Checkpoint, Event, Operation, Run
from tuneyard.jobs.storage import checkpoints
from tuneyard.platform import audit
from tuneyard.platform.celery import send_to_server
from tuneyard.platform.models import Membership, Team
from tuneyard.spec import tasks
from tuneyard.spec.manifest import Manifest, StoredFile

TEMPORARY_LIFETIME = timedelta(hours=1)
AUTOMATIC = {"kind": "checkpoint", "purpose": "state", "is_automatic": True}
"""The `Operation.details` of a save that the server makes by itself."""
_MAX_TTL_SECONDS = 100 * 365 * 86_400


def listed(team: Team, run: Run | None = None) -> QuerySet[Checkpoint]:
    named = Checkpoint.objects.filter(job__team=team).exclude(name="").exclude(expires_at__lte=timezone.now())
    return (named.filter(job=run.job_id) if run else named).order_by("-created_at")


def queued(run: Run, purpose: str, name: str) -> QuerySet[Operation]:
    return operations.pending(run=run, kind=Operation.Kind.SAVE, details__purpose=purpose, details__name=name)


def names(run: Run, purpose: str) -> set[str]:
    """The names that the client has given to stored or queued saves."""
    stored = listed(run.job.team, run).filter(purpose=purpose, is_automatic=False).values_list("name", flat=True)
    waiting = operations.pending(run=run, kind=Operation.Kind.SAVE, details__purpose=purpose)
    return {*stored, *(details["name"] for details in waiting.values_list("details", flat=True))}


def expiry(ttl_seconds: float | None) -> datetime | None:
    if ttl_seconds is not None and not 0 < ttl_seconds <= _MAX_TTL_SECONDS:
        raise UserError("ttl_seconds must be above 0 and under a hundred years. Leave it out to keep it for good.")
    return None if ttl_seconds is None else timezone.now() + timedelta(seconds=ttl_seconds)


def set_ttl(checkpoint: Checkpoint, seconds: float | None) -> None:
    with states.locked(checkpoint.work_id) as job:
        named = job.checkpoints.filter(pk=checkpoint.pk).exclude(name="")
        if expires_at := expiry(seconds):
            checkpoints.refuse_if_served(named, "this checkpoint")
        named.update(expires_at=expires_at)


def commit(run: Run, save: Operation, files: list[StoredFile]) -> Checkpoint:
    """Under the run's locks."""
    job, details = run.job, save.details
    manifest = Manifest(kind="result" if details["kind"] == "result" else "checkpoint", step=job.step, files=files)
    checkpoint = Checkpoint(
        id=save.weights_id,
        job=job,
        kind=details["kind"],
        step=job.step,
        stored_manifest=manifest.model_dump(),
        size=sum(file.size for file in files),
        purpose=details.get("purpose", ""),
        name=details.get("name", ""),
        is_automatic=details.get("is_automatic", False),
        metadata=details.get("metadata", {}),
        expires_at=expiry(details.get("ttl_seconds")),
    )
    if checkpoint.is_automatic:
        checkpoint.name = f"automatic-{job.step}-{checkpoint.id[-4:]}"
    if checkpoint.name:
        namesakes = job.checkpoints.filter(purpose=checkpoint.purpose, name=checkpoint.name)
        # An endpoint serves it or may roll back to it, so it only gives up its name.
        for kept in namesakes.filter(endpoint_versions__isnull=False).distinct():
            namesakes.filter(pk=kept.pk).update(name=f"{kept.name[:190]}-{kept.id[-8:]}")
        _retire(namesakes, job.id)
    if checkpoint.purpose == Checkpoint.Purpose.STATE or checkpoint.kind == "result":
        _retire(job.checkpoints.filter(is_automatic=True, endpoint_versions=None), job.id)
    _add(checkpoint)
    return checkpoint


def commit_state_as_result(run: Run) -> None:
    """For a run that is closed while it is parked. It takes no host, and adds no bytes to the storage."""
    job = run.job
    if state := job.checkpoints.filter(pk=run.state_id or "").first():
        manifest = Manifest(kind="result", step=job.step, files=state.manifest.without_optimizer).model_dump()
        _add(Checkpoint(job=job, kind="result", step=job.step, stored_manifest=manifest, size=0, files_of=state))
    else:
        events.log(job.id, "The run has no result: its weights are still those that it started with or last loaded.")


def _add(checkpoint: Checkpoint) -> None:
    checkpoint.save(force_insert=True)
    if checkpoint.kind != "temporary":
        data = {"id": checkpoint.id, "kind": checkpoint.kind, "step": checkpoint.step, "name": checkpoint.name}
        events.record(checkpoint.work_id, [Event(type="checkpoint", data=data)])


def delete(checkpoint: Checkpoint, actor: Membership | None = None) -> None:
    """It is gone from every list at once. Its files stay for as long as a run, a job or an export needs them."""
    with states.locked(checkpoint.work_id) as job:
        checkpoints.refuse_if_served(job.checkpoints.filter(pk=checkpoint.pk), "this checkpoint")
        audit.record(actor, "checkpoint.delete", job, team=job.team, checkpoint=checkpoint.pk, name=checkpoint.name)
        _retire(job.checkpoints.filter(pk=checkpoint.pk), job.id)


def _retire(unwanted: QuerySet[Checkpoint], job_id: str) -> None:
    if unwanted.update(kind="temporary", name="", purpose="", is_automatic=False, expires_at=timezone.now()):
        send_to_server(tasks.TIDY, job_id)


def untidy_jobs(now: datetime) -> set[str]:
    """The jobs with expired saves to delete. Skips unnamed saves that are still in use, which may be for good."""
    expired = Checkpoint.objects.filter(expires_at__lte=now)
    needed = expired.filter(checkpoints.IN_USE, name="").values("pk")
    return set(expired.exclude(pk__in=needed).values_list("job", flat=True))


def tidy(job_id: str, now: datetime | None = None) -> None:
    now = now or timezone.now()
    with states.locked(job_id) as job:
        stored = job.checkpoints.all()
        expired = stored.filter(expires_at__lte=now)
        expired.exclude(name="").update(kind="temporary", name="", purpose="")
        # A sampler's unnamed weights last while they are used. A client that comes back wants its newest ones.
        unnamed = stored.filter(kind="temporary", purpose=Checkpoint.Purpose.SAMPLER)
        used = Operation.objects.filter(ended_at__gt=now - TEMPORARY_LIFETIME, weights_id__in=unnamed.values("pk"))
        newest = [] if job.has_ended else list(unnamed.order_by("-created_at").values_list("pk", flat=True)[:1])
        kept = stored.filter(checkpoints.IN_USE | Q(pk__in=used.values("weights_id")) | Q(pk__in=newest))
        for checkpoint in expired.exclude(pk__in=kept.values("pk")):
            trash.add(job.storage, checkpoint.prefix)
            checkpoint.delete()
