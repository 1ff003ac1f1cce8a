"""`submit`: the one way in for every job, from any front door."""

from typing import Any

from django.db import transaction

from tuneyard.common.schema import Message
from tuneyard.jobs.datasets.create import begin_validation, lock_datasets
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Job, JobInput, MetadataPair
from tuneyard.jobs.storage import sources
from tuneyard.jobs.submit import idempotency, judges, trackers
from tuneyard.jobs.submit.drafts import Draft, draft_job
from tuneyard.jobs.validation_queue.claims import request_validation
from tuneyard.platform import audit
from tuneyard.platform.models import Membership
from tuneyard.spec.job import JobSpec

_OF_A_VARIANT = (
    "team created_by method model base_weights start_adapter region storage gpu_type gpus priority preemptible"
)
_OF_ITS_INPUTS = "dataset for_evaluation options skip_bad_rows reading"


class Extras(Message):
    """What a job may be given beside its spec."""

    metadata: dict[str, str] = {}
    auto_settings: list[str] = []
    openai_request: dict[str, Any] | None = None
    warnings: list[str] = []
    """For its log."""


class _Request(Message):
    spec: JobSpec
    extras: Extras


def submit(actor: Membership, spec: JobSpec, idempotency_key: str = "", extras: Extras | None = None) -> Job:
    given = extras or Extras()

    def start(request_sha256: str) -> Job:
        draft = prepare(actor, spec, given)
        job = draft.job
        job.idempotency_key, job.request_sha256 = idempotency_key, request_sha256
        save(draft, given)
        audit.record(actor, "job.submit", job)
        return job

    return idempotency.once(actor.team.jobs.all(), idempotency_key, _Request(spec=spec, extras=given), start)


def prepare(actor: Membership, spec: JobSpec, extras: Extras, like: Job | None = None) -> Draft:
    """All of `submit` that may wait for the Hub, and so must come before a transaction."""
    keys = trackers.encrypted_keys(actor.user, spec)
    draft = draft_job(actor, spec, like=like)
    job = draft.job
    job.encrypted_tracker_keys = keys
    job.auto_settings, job.openai_request = [*job.auto_settings, *extras.auto_settings], extras.openai_request
    return draft


def submit_variant(job: Job, spec: JobSpec, encrypted_tracker_keys: dict[str, str]) -> Job:
    """A validated job with other hyperparameters. It has the very same model, starting weights and rows."""
    variant = Job(name=spec.name or job.name, stored_spec=spec.model_dump(mode="json"), **_copied(job, _OF_A_VARIANT))
    variant.encrypted_tracker_keys = encrypted_tracker_keys
    inputs = [JobInput(**_copied(item, _OF_ITS_INPUTS)) for item in job.inputs.all()]
    save(Draft(variant, inputs, list(job.judges.all())), Extras())
    return variant


def _copied(row: object, names: str) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names.split()}


@transaction.atomic
def save(draft: Draft, extras: Extras) -> None:
    job = draft.job
    if job.start:
        sources.lock_checkpoints([job.start], "start_from")
    lock_datasets([item.dataset for item in draft.inputs if not item.dataset._state.adding], "datasets")
    job.save()
    judges.save(draft.judges, job=job)
    pairs = extras.metadata.items()
    MetadataPair.objects.bulk_create(MetadataPair(job=job, key=key, value=value) for key, value in pairs)
    for item in draft.inputs:
        if item.dataset._state.adding:
            begin_validation(item.dataset)
        item.job = job
        item.save()
    events.status(job.id, job.status)
    for warning in extras.warnings:
        events.log(job.id, warning, "warning")
    request_validation(Job, job.id)
