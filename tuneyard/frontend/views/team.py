"""The team page, and joining a team by invitation."""

from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from tuneyard.common.errors import ConflictError
from tuneyard.frontend.forms import RoleForm, SignUpForm, TeamForm
from tuneyard.frontend.views.base import member_page, owner_page, show, site_admin_page, viewer_page
from tuneyard.frontend.views.sign_in import ways_to_sign_in
from tuneyard.platform import audit
from tuneyard.platform.auth import members
from tuneyard.platform.auth.sessions import switch_team
from tuneyard.platform.models import Invitation, Membership, Role


def _page(request: HttpRequest, actor: Membership, **context: Any) -> HttpResponse:
    return show(
        request,
        actor,
        "accounts/team.html",
        members=actor.team.memberships.select_related("user").order_by("pk"),
        invitations=Invitation.usable().filter(team=actor.team).order_by("expires_at"),
        other_teams=actor.user.memberships.exclude(pk=actor.pk).select_related("team"),
        roles=Role,
        paused_webhooks=actor.team.webhooks.filter(enabled=True).exclude(confirmed_by__in=Membership.managing()),
        **ways_to_sign_in(),
        **{"invite_form": RoleForm(), "team_form": TeamForm(), **context},
    )


@member_page
def team(request: HttpRequest, actor: Membership) -> HttpResponse:
    return _page(request, actor)


@require_POST
@viewer_page
def switch(request: HttpRequest, actor: Membership) -> HttpResponse:
    team_id = request.POST.get("team", "").replace("\0", "")
    switch_team(request, get_object_or_404(actor.user.memberships, team_id=team_id).team_id)
    return redirect("jobs")


@require_POST
@site_admin_page
def create(request: HttpRequest, actor: Membership) -> HttpResponse:
    form = TeamForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, team_form=form)
    with transaction.atomic():
        membership = Membership.objects.create(user=actor.user, team=form.save(), role=Role.OWNER)
        audit.record(membership, "team.create", membership.team)
    switch_team(request, membership.team_id)
    return redirect("team")


@require_POST
@owner_page
def invite(request: HttpRequest, actor: Membership) -> HttpResponse:
    form = RoleForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, invite_form=form)
    issued, token = Invitation.issue(actor, form.cleaned_data["role"])
    audit.record(actor, "invitation.create", issued, role=issued.role)
    return _page(request, actor, new_link=_link_for_others(request, reverse("invitation", args=[token])))


def _link_for_others(request: HttpRequest, path: str) -> str:
    # A public URL that was never set is a loopback address, even on a server that others reach.
    if urlsplit(settings.PUBLIC_URL).hostname in ("localhost", "127.0.0.1", "::1"):
        return request.build_absolute_uri(path)
    return settings.PUBLIC_URL + path


@require_POST
@owner_page
def withdraw(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    found = get_object_or_404(actor.team.invitations, pk=id)
    audit.record(actor, "invitation.withdraw", found, role=found.role)
    found.delete()
    return redirect("team")


@require_POST
@owner_page
def change_role(request: HttpRequest, actor: Membership, id: int) -> HttpResponse:
    member, form = get_object_or_404(actor.team.memberships, pk=id), RoleForm(request.POST)
    if not form.is_valid():
        messages.error(request, f"Choose one of the roles: {', '.join(Role.values)}.")
        return redirect("team")
    try:
        members.change_role(actor, member, role := Role(form.cleaned_data["role"]))
        messages.success(request, f"{member.user} now has the role {role}, and so do their API keys.")
    except ConflictError as error:
        messages.error(request, error.message)
    return redirect("team")


@require_POST
@owner_page
def remove_member(request: HttpRequest, actor: Membership, id: int) -> HttpResponse:
    member = get_object_or_404(actor.team.memberships, pk=id)
    try:
        members.remove(actor, member)
        messages.success(request, f"{member.user} has left the team, and their API keys for it no longer work.")
    except ConflictError as error:
        messages.error(request, error.message)
    return redirect("team")


def invitation(request: HttpRequest, token: str) -> HttpResponse:
    found = Invitation.find(token)
    is_known = request.user.is_authenticated
    form = SignUpForm(request.POST or None) if settings.PASSWORDS and not is_known else None
    present = found.team.memberships.filter(user=request.user.pk).first() if found and is_known else None
    if found and present and (present.from_groups or present.has_at_least(found.role)):
        # It is left for the person that it was meant for.
        return render(request, "accounts/invitation.html", {"invitation": found, "present": present})
    if found and request.method == "POST" and (form.is_valid() if form else is_known):
        with transaction.atomic():
            user = form.save() if form else request.user
            if membership := found.accept(user):  # type: ignore[arg-type]
                audit.record(membership, "member.join", membership.user, role=membership.role, invitation=found.pk)
                if not is_known:
                    login(request, membership.user)
                switch_team(request, membership.team_id)
                return redirect("jobs")
            transaction.set_rollback(True)
        found = None
    context = {"invitation": found, "form": form, **ways_to_sign_in()}
    return render(request, "accounts/invitation.html", context, status=200 if found else 404)
