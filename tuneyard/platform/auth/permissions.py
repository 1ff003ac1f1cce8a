"""Who may do what. The pages and every API ask here. Any member of a team may read all of that team's work."""

from django.core.exceptions import PermissionDenied
from django.db.models import Model

from tuneyard.platform.models import Membership

VIEWERS_ONLY_LOOK = "You are a viewer in this team, and can only look. Ask one of its owners to make you a member."
OWNERS_ONLY = "Only the team's owners can do this. Ask one of them."
ENDPOINTS_ONLY = "This API key can only call endpoints. For anything else, make another on your account page."
SITE_ADMINS_ONLY = "Only a site admin can do this. Ask one."


class NotAllowedError(PermissionDenied):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def may_cancel(actor: Membership, work: Model) -> bool:
    """Who may cancel, pause or resume a job or an export of their team: anyone but a viewer, whoever submitted it."""
    return actor.can_change


def require_may_cancel(actor: Membership, work: Model) -> None:
    if not may_cancel(actor, work):
        raise NotAllowedError("You may not cancel, pause or resume this. Ask one of the team's owners.", "forbidden")


def require_change(actor: Membership, *, read_only_key: bool = False) -> None:
    """For whatever changes something, uses a GPU or runs a user's code."""
    if not actor.can_change:
        raise NotAllowedError(VIEWERS_ONLY_LOOK, "viewer")
    if read_only_key:
        raise NotAllowedError("This API key is read-only. Make a full one on your account page.", "read_only_key")


def require_owner(actor: Membership) -> None:
    """For members, invitations, webhooks and the audit log."""
    if not actor.manages_team:
        raise NotAllowedError(OWNERS_ONLY, "owners_only")


def require_site_admin(actor: Membership) -> None:
    """For the fleet, quotas and new teams."""
    if not actor.user.is_superuser:
        raise NotAllowedError(SITE_ADMINS_ONLY, "site_admins_only")
