"""Cancelling, pausing and resuming at a user's request. `platform.auth.permissions` says who may."""

from typing import Literal

from tuneyard.jobs import kinds
from tuneyard.jobs.models import AnyWork
from tuneyard.platform import audit
from tuneyard.platform.auth import permissions
from tuneyard.platform.models import Membership

Action = Literal["cancel", "pause", "resume"]


def perform(actor: Membership, action: Action, work: AnyWork) -> None:
    permissions.require_may_cancel(actor, work)
    getattr(kinds.of(work), action)(work.id)
    audit.record(actor, f"{work.called()}.{action}", work)
