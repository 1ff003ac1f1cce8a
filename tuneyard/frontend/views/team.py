"""The team page, and joining a team by invitation."""

from typing import Any

from django.contrib import messages
from django.contrib.auth import login
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils import timezone
from django.views.decorators.http import require_POST

from tuneyard.frontend.forms import InviteForm, SignUpForm, TeamForm
from tuneyard.frontend.views.base import member_page, show
from tuneyard.platform.models import Invitation, Membership, Role
from tuneyard.platform.sessions import switch_team


def _page(request: HttpRequest, actor: Membership, **context: Any) -> HttpResponse:
    return show(
        request,
        actor,
        "accounts/team.html",
        members=actor.team.memberships.select_related("user").order_by("pk"),
        invitations=actor.team.invitations.filter(expires_at__gt=timezone.now()).order_by("expires_at"),
        other_teams=actor.user.memberships.exclude(pk=actor.pk).select_related("team"),
        storages=actor.team.storages.select_related("bucket").order_by("created_at"),
        **{"invite_form": InviteForm(), "team_form": TeamForm(), **context},
    )


def _require(allowed: bool) -> None:
    if not allowed:
        raise PermissionDenied


@member_page
def team(request: HttpRequest, actor: Membership) -> HttpResponse:
    return _page(request, actor)


@require_POST
@member_page
def switch(request: HttpRequest, actor: Membership) -> HttpResponse:
    switch_team(request, get_object_or_404(actor.user.memberships, team_id=request.POST.get("team")).team_id)
    return redirect("jobs")


@require_POST
@member_page
def create(request: HttpRequest, actor: Membership) -> HttpResponse:
    _require(actor.user.is_superuser)
    form = TeamForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, team_form=form)
    with transaction.atomic():
        membership = Membership.objects.create(user=actor.user, team=form.save(), role=Role.OWNER)
    switch_team(request, membership.team_id)
    return redirect("team")


@require_POST
@member_page
def invite(request: HttpRequest, actor: Membership) -> HttpResponse:
    _require(actor.manages_team)
    form = InviteForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, invite_form=form)
    token = Invitation.issue(actor.team, form.cleaned_data["role"])
    return _page(request, actor, new_link=request.build_absolute_uri(reverse("invitation", args=[token])))


@require_POST
@member_page
def withdraw(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    _require(actor.manages_team)
    get_object_or_404(actor.team.invitations, pk=id).delete()
    return redirect("team")


@require_POST
@member_page
def remove_member(request: HttpRequest, actor: Membership, id: int) -> HttpResponse:
    _require(actor.manages_team)
    # Nobody removes themselves, so a team always keeps someone who can manage it.
    member = get_object_or_404(actor.team.memberships.exclude(pk=actor.pk), pk=id)
    member.delete()
    messages.success(request, f"{member.user} has left the team, and their API keys for it no longer work.")
    return redirect("team")


def invitation(request: HttpRequest, token: str) -> HttpResponse:
    found = Invitation.find(token)
    form = None if request.user.is_authenticated else SignUpForm(request.POST or None)
    if found and request.method == "POST" and (form is None or form.is_valid()):
        with transaction.atomic():
            user = form.save() if form else request.user
            if membership := found.accept(user):  # type: ignore[arg-type]
                login(request, membership.user)
                switch_team(request, membership.team_id)
                return redirect("jobs")
            transaction.set_rollback(True)
        found = None
    context = {"invitation": found, "form": form}
    return render(request, "accounts/invitation.html", context, status=200 if found else 404)
