"""`submit`: the one way in for every job, from any front door."""

import hashlib

from django.db import IntegrityError, transaction

from tuneyard.jobs import events
from tuneyard.jobs.claims import request_validation
from tuneyard.jobs.datasets.create import begin_validation
from tuneyard.jobs.drafts import Draft, draft_job
from tuneyard.jobs.models import Event, Job
from tuneyard.platform.encryption import encrypt
from tuneyard.platform.models import Membership, Secret
from tuneyard.spec.errors import ConflictError, FieldError, UserError
from tuneyard.spec.job import JobSpec


def submit(actor: Membership, spec: JobSpec, idempotency_key: str = "") -> Job:
    if len(idempotency_key) > 255 or not idempotency_key.isprintable():
        raise UserError("An idempotency key is at most 255 printable characters.")
    request_sha256 = hashlib.sha256(spec.model_dump_json().encode()).hexdigest()
    if earlier := _earlier_job(actor, idempotency_key, request_sha256):
        return earlier
    encrypted_wandb_key = _wandb_key(actor, spec)
    draft = draft_job(actor, spec)
    job = draft.job
    job.idempotency_key, job.request_sha256 = idempotency_key, request_sha256
    job.encrypted_wandb_key = encrypted_wandb_key
    try:
        _save(draft)
    except IntegrityError:
        # The same request arrived twice at once, and the other one won.
        if earlier := _earlier_job(actor, idempotency_key, request_sha256):
            return earlier
        raise
    return job


def _earlier_job(actor: Membership, key: str, request_sha256: str) -> Job | None:
    job = actor.team.jobs.filter(idempotency_key=key).first() if key else None
    if job is not None and job.request_sha256 != request_sha256:
        message = f"This idempotency key already started {job.id}, with other settings. Use a new key."
        raise ConflictError(message, code="idempotency_key_reused")
    return job


def _wandb_key(actor: Membership, spec: JobSpec) -> str:
    if (wandb := spec.tracking.wandb) is None:
        return ""
    if key := wandb.api_key and wandb.api_key.get_secret_value().strip():
        return encrypt(key)
    if not actor.user.secret(Secret.Kind.WANDB):
        raise FieldError("tracking.wandb.api_key", "Give a W&B key here, or save one on your account page.")
    return ""


@transaction.atomic
def _save(draft: Draft) -> None:
    job = draft.job
    job.save()
    for item in draft.inputs:
        if item.dataset._state.adding:
            begin_validation(item.dataset)
        item.job = job
        item.save()
    events.record(job.id, [Event(type="status", data={"status": job.status})])
    request_validation(Job, job.id)
