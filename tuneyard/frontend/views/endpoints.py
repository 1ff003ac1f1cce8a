"""The list of endpoints with the form for a new one, and an endpoint's page."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from tuneyard.common.errors import TuneyardError
from tuneyard.common.schema import parse
from tuneyard.frontend.views.base import member_page, page_of, show
from tuneyard.frontend.weights import weights_of
from tuneyard.jobs.endpoints import changes, report
from tuneyard.jobs.models import Checkpoint
from tuneyard.platform.models import Membership
from tuneyard.spec.endpoint import EndpointChange, EndpointSpec, Rollback


def _offered(actor: Membership, chosen: str) -> list[Checkpoint]:
    """The newest, and those that the user came with, however old."""
    newest = weights_of(actor.team.jobs.all())
    if not chosen.isprintable() or any(item.id == chosen for item in newest):
        return newest
    return [item for item in weights_of(actor.team.jobs.filter(checkpoints=chosen)) if item.id == chosen] + newest


@member_page
def endpoint_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    given, error = request.POST or request.GET, None
    name, chosen = given.get("name", "").strip(), given.get("model", "")
    asked = {"name": name, "model": chosen, "keep_warm": "keep_warm" in given}
    if request.method == "POST":
        try:
            return redirect("endpoint", changes.create(actor, parse(EndpointSpec, asked)).name)
        except TuneyardError as refusal:
            error = refusal
    page = page_of(request, report.endpoints_of(actor.team).order_by("name"))
    shown = {"page": page, "endpoints": list(map(report.describe, page)), "weights": _offered(actor, chosen)}
    return show(request, actor, "endpoints/list.html", **shown, asked=asked, chosen=chosen, error=error)


@member_page
def endpoint_page(request: HttpRequest, actor: Membership, name: str) -> HttpResponse:
    row = get_object_or_404(report.endpoints_of(actor.team), name=name)
    if request.method == "POST":
        try:
            asked = {key: request.POST.get(key) for key in EndpointChange.model_fields}
            changes.change(actor, name, parse(EndpointChange, asked))
        except TuneyardError as error:
            messages.error(request, error.message)
        return redirect("endpoint", name)
    endpoint, chosen = report.describe(row), request.GET.get("model", "")
    jobs = [version.weights and version.weights.job_id for version in report.newest_versions(row)]
    history = list(zip(endpoint.history, jobs, strict=True))
    others = [item for item in _offered(actor, chosen) if item.id != row.weights_id]
    return show(
        request, actor, "endpoints/page.html", endpoint=endpoint, history=history, weights=others, chosen=chosen
    )


@require_POST
@member_page
def roll_back(request: HttpRequest, actor: Membership, name: str) -> HttpResponse:
    get_object_or_404(actor.team.endpoints, name=name)
    try:
        changes.roll_back(actor, name, parse(Rollback, {"from_version": request.POST.get("version")}).from_version)
    except TuneyardError as error:
        messages.error(request, error.message)
    return redirect("endpoint", name)
