"""What an attempt is given: its token, its task, the files that the task names, and its owner's secrets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core import signing

from tuneyard.common.errors import UserError
from tuneyard.jobs import kinds
from tuneyard.jobs.models import AnyWork, Attempt, Checkpoint, Storage
from tuneyard.jobs.storage.stores import open_store, worker_policy
from tuneyard.spec.manifest import StoredFile
from tuneyard.spec.worker import Assignment, SignedDownload, SignedUrl

_TOKEN_SALT = "tuneyard.attempt"


def token_of(attempt: Attempt) -> str:
    return signing.Signer(salt=_TOKEN_SALT).sign(attempt.id)


def attempt_id_of(token: str) -> str | None:
    """Checks only the signature. The caller must check that the worker's token is not revoked."""
    try:
        return signing.Signer(salt=_TOKEN_SALT).unsign(token)
    except signing.BadSignature:
        return None


def assignment_for(attempt: Attempt) -> Assignment:
    work = attempt.work
    assignment = Assignment.model_validate(
        {
            "attempt_id": attempt.id,
            "kind": attempt.kind,
            "token": token_of(attempt),
            "heartbeat_seconds": settings.HEARTBEAT_SECONDS,
            "devices": attempt.devices,
            "member": attempt.machine if attempt.machines > 1 else None,
            "work_id": work.id,
            "model": work.model.ref,
            "model_is_restricted": work.model.restricted,
            "hub_token": work.model.hub_token(work.created_by),
        }
    )
    if not attempt.only_prepares:
        kinds.of(work).add_task(assignment, work)
    return assignment


def ticket_for(attempt_id: str, storage: Storage, key: str) -> str:
    """Salted with the attempt, so that a ticket is of no use to any other."""
    return signing.dumps([storage.id, key], salt=attempt_id)


def base_model(assignment: Assignment, work: AnyWork) -> dict[str, Any]:
    """The fields by which every task names its model. The worker fills in the path."""
    return {
        "model_path": Path(),
        "model_revision": work.model.revision if work.model.source == "hub" else None,
        "base_weights": work.base_weights and add_weights(assignment, work.base_weights, "base"),
    }


def add_weights(assignment: Assignment, checkpoint: Checkpoint, folder: str, only: str | None = None) -> str:
    wanted = [file for file in checkpoint.manifest.without_optimizer if only in (None, file.name)]
    files = downloads(assignment.attempt_id, checkpoint, wanted)
    assignment.files += [file.model_copy(update={"name": f"{folder}/{file.name}"}) for file in files]
    return folder


def downloads(attempt_id: str, checkpoint: Checkpoint, files: Iterable[StoredFile]) -> list[SignedDownload]:
    storage, prefix = checkpoint.work.storage, checkpoint.prefix
    return [
        SignedDownload(**dict(file), ticket=ticket_for(attempt_id, storage, f"{prefix}/{file.name}")) for file in files
    ]


def sign_download(attempt: Attempt, ticket: str) -> SignedUrl:
    try:
        storage_id, key = signing.loads(ticket, salt=attempt.id)
    except signing.BadSignature:
        raise UserError("The ticket was not issued to this attempt.") from None
    bucket = Storage.objects.get(pk=storage_id).bucket
    return SignedUrl(url=open_store(bucket).sign_download(key, "worker"), policy=worker_policy(bucket))
