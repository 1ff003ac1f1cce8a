"""The team's batches, which programs start through /v1/batches."""

from django.contrib import messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from tuneyard.common.errors import TuneyardError
from tuneyard.frontend.views.base import member_page, page_of, show
from tuneyard.jobs.batches.status import standing
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.history.search import named
from tuneyard.jobs.lifecycle import actions
from tuneyard.jobs.models import Generation
from tuneyard.platform.models import Membership
from tuneyard.platform.web.sent_forms import page_address

# The badge that each of OpenAI's statuses looks like. Any other is under way.
_TONES = {"validating": "validating", "completed": "succeeded", "failed": "failed", "cancelled": "cancelled"}
_ENDED = ("completed", "failed", "cancelled")


def _batches(actor: Membership) -> QuerySet[Generation]:
    return actor.team.generations.filter(purpose=Generation.Purpose.BATCH)


@member_page
def batch_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    works = _batches(actor).select_related("created_by").order_by("-created_at", "-id")
    if search := storable(request.GET.get("q", "")).strip():
        works = works.filter(named(search, "batch"))
    page = page_of(request, works)
    stored = set(actor.team.datasets.filter(made_by__in=list(page)).values_list("pk", flat=True))
    listed = []
    for work in page:
        status, outcome = standing(work)
        outputs = {"Output": outcome.output_file_id, "Errors": outcome.error_file_id}
        files = {"Requests": work.dataset_id} | {label: id for label, id in outputs.items() if id in stored}
        shown = {"status": status.replace("_", " "), "tone": _TONES.get(status, "running"), "files": files}
        listed.append({"work": work, "outcome": outcome, **shown})
    is_live = any(item["status"] not in _ENDED for item in listed)
    return show(request, actor, "batches/list.html", page=page, listed=listed, is_live=is_live, search=search)


@require_POST
@member_page
def cancel(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    try:
        actions.perform(actor, "cancel", get_object_or_404(_batches(actor), pk=id))
    except TuneyardError as error:
        messages.error(request, error.message)
    return redirect(page_address(request) if "drawn_at" in request.POST else "batches")
