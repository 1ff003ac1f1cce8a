"""Which team a signed-in browser is acting for."""

from django.http import HttpRequest

from tuneyard.platform.models import Membership


def current_membership(request: HttpRequest) -> Membership | None:
    if not request.user.is_authenticated:
        return None
    memberships = Membership.objects.filter(user=request.user).select_related("user", "team").order_by("pk")
    return memberships.filter(team_id=request.session.get("team", "")).first() or memberships.first()


def switch_team(request: HttpRequest, team_id: str) -> None:
    request.session["team"] = team_id
