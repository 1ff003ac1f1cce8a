"""`submit`: the one way in for every job, from any front door."""

from django.db import transaction

from tuneyard.jobs import events, idempotency, sources, trackers
from tuneyard.jobs.claims import request_validation
from tuneyard.jobs.datasets.create import begin_validation, hold
from tuneyard.jobs.drafts import Draft, draft_job
from tuneyard.jobs.models import Event, Job
from tuneyard.platform import audit
from tuneyard.platform.models import Membership
from tuneyard.spec.job import JobSpec


def submit(actor: Membership, spec: JobSpec, idempotency_key: str = "") -> Job:
    def start(request_sha256: str) -> Job:
        keys = trackers.encrypted_keys(actor.user, spec)
        draft = draft_job(actor, spec)
        job = draft.job
        job.idempotency_key, job.request_sha256, job.encrypted_tracker_keys = idempotency_key, request_sha256, keys
        _save(draft)
        audit.record(actor, "job.submit", job)
        return job

    return idempotency.once(actor.team.jobs.all(), idempotency_key, spec, start)


@transaction.atomic
def _save(draft: Draft) -> None:
    job = draft.job
    if job.start:
        sources.hold([job.start], "start_from")
    hold([item.dataset for item in draft.inputs if not item.dataset._state.adding], "datasets")
    job.save()
    for item in draft.inputs:
        if item.dataset._state.adding:
            begin_validation(item.dataset)
        item.job = job
        item.save()
    events.record(job.id, [Event(type="status", data={"status": job.status})])
    request_validation(Job, job.id)
