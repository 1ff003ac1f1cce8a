"""An endpoint: a name that stays while the weights behind it change."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tuneyard.common.schema import Message, Settings
from tuneyard.spec.fields import Name
from tuneyard.spec.replies import Growing
from tuneyard.spec.verdict import Verdict

NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
Status = Literal["loaded", "loading", "waiting", "unloaded"]


def _is_a_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("Give up to 63 of a-z, 0-9, '.', '_' and '-', with a letter or a digit first")
    return name


class EndpointChange(Settings):
    """What is left out stays as it is."""

    model: Name | None = None
    keep_warm: bool | None = None


class EndpointSpec(Settings):
    name: Annotated[str, AfterValidator(_is_a_name)]
    """What callers give as `model` under `/v1`: lower-case letters, digits, `.`, `_` and `-`."""
    model: Name
    """A job's id for its result, a checkpoint's id, or the `ft:` name of either."""
    keep_warm: bool = False
    """Keep the model loaded on a device that no job can take. The team is charged for it, also while it is idle."""


class Rollback(Settings):
    from_version: int | None = Field(None, ge=1, lt=2**31)
    """The version to undo. With it, a request that is sent twice goes back only once."""


class EndpointVersion(Message):
    version: int
    model: str
    """The id of a job, for its result, or of a checkpoint."""
    description: str
    is_deleted: bool
    """Its weights are gone, so the endpoint cannot go back to it."""
    undoes: int | None
    """Of a rollback: the version that it undid."""
    verdict: Growing[Verdict] | None
    summary: str | None
    """The verdict in words."""
    changed_by: str
    created_at: datetime


class Endpoint(Message):
    name: str
    model: str
    keep_warm: bool
    status: Growing[Status]
    """Of its model. One that is `unloaded` is loaded by the next request."""
    waiting_reason: str | None
    version: int
    rollback_to: int | None
    """The version whose weights a rollback would bring back."""
    history: list[EndpointVersion]
    """Newest first, and at most 100."""
    created_at: datetime
