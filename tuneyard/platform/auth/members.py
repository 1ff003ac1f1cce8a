"""Changing who is in a team. A team never loses its last owner."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.db import transaction

from tuneyard.common.errors import ConflictError
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Role, Team, User

NEEDS_AN_OWNER = "A team needs an owner. Make someone else an owner first."


@contextmanager
def _keeping_an_owner(team: Team) -> Iterator[None]:
    with transaction.atomic():
        # Or two owners could each step down at once, counting on the other.
        Team.objects.select_for_update(no_key=True).get(pk=team.pk)
        owners = team.memberships.filter(role=Role.OWNER, user__is_active=True)
        had_one = owners.exists()
        yield
        if had_one and not owners.exists():
            raise ConflictError(NEEDS_AN_OWNER, code="last_owner")


def belongs(user: User, team_id: str) -> bool:
    """The work of someone who has left goes on, but must send nothing more to their own accounts."""
    return user.is_active and user.memberships.filter(team=team_id).exists()


def change_role(actor: Membership, member: Membership, role: Role) -> None:
    if member.from_groups and member.role != role and settings.SINGLE_SIGN_ON:
        raise ConflictError(f"The role of {member.user} follows their groups. Change those at your sign-in provider.")
    with _keeping_an_owner(member.team):
        if Membership.objects.filter(pk=member.pk).exclude(role=role).update(role=role):
            audit.record(actor, "member.change_role", member.user, before=member.role, role=role.value)


def remove(actor: Membership, member: Membership) -> None:
    with _keeping_an_owner(member.team):
        member.delete()
        audit.record(actor, "member.remove", member.user, role=member.role)
