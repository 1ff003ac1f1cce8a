"""A request that is repeated under the same key starts its work once."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from django.db import IntegrityError
from django.db.models import QuerySet
from pydantic import BaseModel

from tuneyard.jobs.models import Work
from tuneyard.spec.errors import ConflictError, UserError

Started = TypeVar("Started", bound=Work)


def once(rows: QuerySet[Started], key: str, request: BaseModel, start: Callable[[str], Started]) -> Started:
    """`start` gets the request's hash, and saves a row that has it and the key. `rows` are the team's."""
    if len(key) > 255 or not key.isprintable():
        raise UserError("An idempotency key is at most 255 printable characters.")
    request_sha256 = hashlib.sha256(request.model_dump_json().encode()).hexdigest()
    if earlier := _earlier(rows, key, request_sha256):
        return earlier
    try:
        return start(request_sha256)
    except IntegrityError:
        # The same request arrived twice at once, and the other one won.
        if earlier := _earlier(rows, key, request_sha256):
            return earlier
        raise


def _earlier(rows: QuerySet[Started], key: str, request_sha256: str) -> Started | None:
    work = rows.filter(idempotency_key=key).first() if key else None
    if work is not None and work.request_sha256 != request_sha256:
        message = f"This idempotency key already started {work.pk}, with other settings. Use a new key."
        raise ConflictError(message, code="idempotency_key_reused")
    return work
