"""A request that is repeated under the same key starts its work once."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from django.db import IntegrityError
from django.db.models import QuerySet
from pydantic import BaseModel

from tuneyard.common.errors import ConflictError, UserError
from tuneyard.jobs.models import Dataset, Sweep, Work

Started = TypeVar("Started", bound=Work | Sweep)
Made = TypeVar("Made", bound=Work | Sweep | Dataset)


def once(rows: QuerySet[Started], key: str, request: BaseModel, start: Callable[[str], Started]) -> Started:
    """`start` gets the request's hash, and saves a row that has it and the key. `rows` are the team's."""
    request_sha256 = hashlib.sha256(request.model_dump_json().encode()).hexdigest()
    work = find_or_make(rows, key, lambda: start(request_sha256))
    if work.request_sha256 != request_sha256:
        raise key_reused(work, "other settings")
    return work


def find_or_make(rows: QuerySet[Made], key: str, make: Callable[[], Made]) -> Made:
    """`make` saves a row that has the key. The caller checks that an earlier one was made for the same request."""
    if len(key) > 255 or not key.isprintable():
        raise UserError("An idempotency key is at most 255 printable characters.")
    if key and (earlier := rows.filter(idempotency_key=key).first()):
        return earlier
    try:
        return make()
    except IntegrityError:
        # The same request arrived twice at once, and the other one won.
        if key and (earlier := rows.filter(idempotency_key=key).first()):
            return earlier
        raise


def key_reused(earlier: Work | Sweep | Dataset, difference: str) -> ConflictError:
    message = f"This idempotency key already started {earlier.pk}, with {difference}. Use a new key."
    return ConflictError(message, code="idempotency_key_reused")
