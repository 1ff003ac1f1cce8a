"""Giving and taking teams, roles and the rights of a site admin, as a person's groups say."""

from typing import Any

from django.conf import settings

from tuneyard.common.errors import UserError
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Role, Team, User
from tuneyard.platform.sso.config import EVERYONE, Rule


def rules_for(claims: dict[str, Any]) -> list[Rule]:
    config = settings.SINGLE_SIGN_ON
    if config.rules and config.groups_claim in claims.get("_claim_names", {}):
        # As Entra does above 200 groups. Taking that for no groups would remove the person from every team.
        raise UserError("You are in too many groups for your provider to list. Ask its admin to send only Tuneyard's.")
    groups = _groups_in(claims)
    groups = groups if isinstance(groups, list) else [groups]
    return [rule for rule in config.rules if rule.group == EVERYONE or rule.group in groups]


def _groups_in(claims: dict[str, Any]) -> Any:
    groups: Any = claims
    claim = settings.SINGLE_SIGN_ON.groups_claim
    for name in [claim] if claim in claims else claim.split("."):
        groups = groups.get(name) if isinstance(groups, dict) else None
    return groups


def require_listed(user: User, claims: dict[str, Any], rules: list[Rule]) -> None:
    """A scope or a mapper that was dropped must not take everyone's teams, and their keys with them."""
    kept = {rule.team.casefold() for rule in rules if rule.team}
    held = user.memberships.filter(from_groups=True).values_list("team__name", flat=True)
    if _groups_in(claims) is None and any(name.casefold() not in kept for name in held):
        raise UserError(
            f"Your provider sent no list of groups ('{settings.SINGLE_SIGN_ON.groups_claim}'), so nothing says that "
            "you still belong to your teams. Ask its admin to check your groups, and that they are sent."
        )


def apply(user: User, rules: list[Rule]) -> None:
    """Inside a transaction. A team that was joined by invitation stays, unless a rule has given it too."""
    roles: dict[Team, str] = {}
    for name, role in ((rule.team, rule.role) for rule in rules if rule.team and rule.role):
        team = _team(name)
        roles[team] = min(role, roles.get(team, role), key=Role.values.index)
    for lost in user.memberships.filter(from_groups=True).exclude(team__in=roles).select_related("team"):
        lost.delete()
        audit.record(None, "member.remove", user, team=lost.team, role=lost.role, by="groups")
    for team, role in roles.items():
        before = user.memberships.filter(team=team).values_list("role", flat=True).first()
        Membership.objects.update_or_create(user=user, team=team, defaults={"role": role, "from_groups": True})
        if before is None:
            audit.record(None, "member.join", user, team=team, role=role, by="groups")
        elif before != role:
            audit.record(None, "member.change_role", user, team=team, before=before, role=role, by="groups")
    is_admin = any(rule.team is None for rule in rules)
    # A site admin who was made by hand is the way back in when the rules are wrong.
    if not user.is_superuser if is_admin else user.admin_from_groups:
        user.admin_from_groups = user.is_superuser = user.is_staff = is_admin
        user.save(update_fields=["admin_from_groups", "is_superuser", "is_staff"])
        audit.record(None, "user.change", user, site_admin=is_admin, by="groups")


def _team(name: str) -> Team:
    if team := Team.objects.filter(name=name).first() or Team.objects.filter(name__iexact=name).first():
        return team
    team, is_new = Team.objects.get_or_create(name=name)
    if is_new:
        audit.record(None, "team.create", team, team=team, by="groups")
    return team
