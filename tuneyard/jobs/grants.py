"""What an attempt is given: its token, its inputs, and its owner's secrets."""

from django.conf import settings
from django.core import signing

from tuneyard.jobs.models import Attempt, Checkpoint, Job, JobInput, Storage
from tuneyard.jobs.stores import open_store
from tuneyard.platform.encryption import decrypt
from tuneyard.platform.models import Secret
from tuneyard.spec.errors import UserError
from tuneyard.spec.events import Failure
from tuneyard.spec.worker import Grant, ResumePoint, SignedDownload

_TOKEN_SALT = "tuneyard.attempt"


def attempt_of_token(token: str) -> Attempt | None:
    """Ended attempts too, so that they can be told that they are stale."""
    try:
        attempt_id = signing.Signer(salt=_TOKEN_SALT).unsign(token)
    except signing.BadSignature:
        return None
    attempts = Attempt.objects.select_related("job__storage__bucket")
    return attempts.filter(pk=attempt_id, worker__token__revoked=False).first()


def grant_for(attempt: Attempt) -> Grant:
    job = attempt.job
    grant = Grant.model_validate(
        {
            "attempt_id": attempt.id,
            "kind": attempt.kind,
            "token": signing.Signer(salt=_TOKEN_SALT).sign(attempt.id),
            "heartbeat_seconds": settings.HEARTBEAT_SECONDS,
            "devices": attempt.devices,
            "job_id": job.id,
            "spec": job.spec,
            "model": job.model.ref,
            "model_is_restricted": job.model.restricted,
            "hub_token": job.created_by.secret(Secret.Kind.HUB) if job.model.restricted else None,
        }
    )
    if attempt.kind == "train":
        inputs = list(job.inputs.all())
        grant.train_files = [_token_file(attempt, item) for item in inputs if not item.for_evaluation]
        grant.evaluation_file = next((_token_file(attempt, item) for item in inputs if item.for_evaluation), None)
        checkpoints = job.checkpoints.filter(kind="checkpoint").order_by("-created_at")[:5]
        grant.checkpoints = [_resume_point(attempt, checkpoint) for checkpoint in checkpoints]
        failures = job.attempts.filter(failure__isnull=False).order_by("-created_at").values_list("failure", flat=True)
        grant.layout = next(filter(None, (Failure.model_validate(item).next_layout for item in failures)), None)
        grant.wandb_key = _wandb_key(job)
    return grant


def _wandb_key(job: Job) -> str | None:
    if job.spec.tracking.wandb is None:
        return None
    return decrypt(job.encrypted_wandb_key) if job.encrypted_wandb_key else job.created_by.secret(Secret.Kind.WANDB)


def _ticket(attempt: Attempt, storage: Storage, key: str) -> str:
    """Salted with the attempt, so that a ticket is of no use to any other."""
    return signing.dumps([storage.id, key], salt=attempt.id)


def _token_file(attempt: Attempt, item: JobInput) -> SignedDownload:
    tokens = item.tokenization
    assert tokens is not None, "A job is queued only once its data is tokenised"
    ticket = _ticket(attempt, item.dataset.storage, tokens.key)
    return SignedDownload(name=f"data/{tokens.id}.arrow", size=tokens.size, sha256=tokens.sha256, ticket=ticket)


def _resume_point(attempt: Attempt, checkpoint: Checkpoint) -> ResumePoint:
    prefix = checkpoint.prefix
    files = [
        SignedDownload(**file.model_dump(), ticket=_ticket(attempt, attempt.job.storage, f"{prefix}/{file.name}"))
        for file in checkpoint.manifest.files
    ]
    return ResumePoint(step=checkpoint.step, files=files)


def sign_download(attempt: Attempt, ticket: str) -> str:
    try:
        storage_id, key = signing.loads(ticket, salt=attempt.id)
    except signing.BadSignature:
        raise UserError("The ticket was not issued to this attempt.") from None
    return open_store(Storage.objects.get(pk=storage_id).bucket).sign_download(key, "worker")
