"""The usage page, and a site admin's view of every team's, where quotas are set."""

from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone
from django.views.decorators.http import require_POST

from tuneyard.common.errors import UserError
from tuneyard.common.schema import parse
from tuneyard.frontend.views.base import member_page, owner_page, page_of, show, site_admin_page
from tuneyard.jobs.models import Quota
from tuneyard.jobs.quotas import defaults, usage_report
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Team

_MAX_QUOTA = 10**9


def _no_limit() -> forms.NumberInput:
    return forms.NumberInput({"placeholder": "No limit"})


class QuotaForm(forms.Form):
    gpus = forms.IntegerField(
        label="GPUs at once", required=False, min_value=0, max_value=_MAX_QUOTA, widget=_no_limit()
    )
    gpu_hours = forms.FloatField(
        label="GPU-hours a month", required=False, min_value=0, max_value=_MAX_QUOTA, widget=_no_limit()
    )
    storage_gib = forms.FloatField(
        label="Storage (GiB)", required=False, min_value=0, max_value=_MAX_QUOTA, widget=_no_limit()
    )
    high_priority = forms.TypedChoiceField(choices=[(True, "Allowed"), (False, "Refused")], coerce="True".__eq__)


def _page(request: HttpRequest, actor: Membership, team: Team, **context: Any) -> HttpResponse:
    if actor.user.is_superuser:
        context.setdefault("form", QuotaForm(initial=forms.model_to_dict(Quota.of(team.id))))
    report = usage_report.report(team.id, timezone.now())
    context["defaults"] = defaults.of(team.id)
    return show(request, actor, "usage/page.html", team=team, usage=report, **context)


@member_page
def usage_page(request: HttpRequest, actor: Membership) -> HttpResponse:
    return _page(request, actor, actor.team)


@require_POST
@owner_page
def set_defaults(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        defaults.change(actor, parse(defaults.JobDefaults, {"max_hours": request.POST.get("max_hours") or None}))
    except UserError as error:
        messages.error(request, error.message)
    else:
        messages.success(request, "Saved the time limit of new jobs.")
    return redirect("usage")


@site_admin_page
def all_teams(request: HttpRequest, actor: Membership) -> HttpResponse:
    page, now = page_of(request, Team.objects.order_by("name")), timezone.now()
    teams = [(team, usage_report.report(team.id, now)) for team in page]
    return show(request, actor, "usage/teams.html", page=page, teams=teams)


@site_admin_page
def team_usage(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    team = get_object_or_404(Team, pk=id)
    if request.method != "POST":
        return _page(request, actor, team)
    form = QuotaForm(request.POST)
    if not form.is_valid():
        return _page(request, actor, team, form=form)
    with transaction.atomic():
        Quota.objects.update_or_create(team=team, defaults=form.cleaned_data)
        audit.record(actor.user, "quota.change", team, team=team, **form.cleaned_data)
    messages.success(request, f"Saved the quota of {team.name}.")
    return redirect("team-usage", team.id)
