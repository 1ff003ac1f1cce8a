"""Evaluations: the list, and each one's progress, scores and rows."""

from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import reverse

from tuneyard.frontend.row_table import Filter, RowTable
from tuneyard.frontend.views.base import member_page, page_of, show
from tuneyard.jobs.evaluations import results
from tuneyard.jobs.evaluations.submit import evaluations_of
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Generation
from tuneyard.platform.models import Membership
from tuneyard.spec import evaluation_text
from tuneyard.spec.evaluation import EvaluatedRow, Findings

_LOG_LINES = 100


@member_page
def evaluation_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    works = evaluations_of(actor.team).select_related("created_by").prefetch_related("answerers")
    page = page_of(request, works.order_by("-created_at", "-id"))
    listed = [(work, results.describe(work)) for work in page]
    is_live = not all(work.has_ended for work in page)
    return show(request, actor, "evaluations/list.html", page=page, listed=listed, is_live=is_live)


@member_page
def evaluation_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    work = get_object_or_404(evaluations_of(actor.team).prefetch_related("answerers"), pk=id)
    log = events.log_entries(work).filter(type="log")[:_LOG_LINES]
    context: dict[str, Any] = {"work": work, "evaluation": results.describe(work), "log": list(log)[::-1]}
    if found := results.findings_of(work):
        best, *others = places = evaluation_text.ranking(found)
        gaps = {place: evaluation_text.gap(found, best, place) for place in others if found.is_ranked}
        context["metrics"] = [found.metric, *(name for name in found.models[0].scores if name != found.metric)]
        context["ranked"] = [
            {
                "result": (result := context["evaluation"].results[place]),
                "scores": [(name, result.scores[name]) for name in context["metrics"]],
                "gap": gaps.get(place),
            }
            for place in places
        ]
        context["table"] = _table(request, work, found)
    return show(request, actor, "evaluations/page.html", **context)


@member_page
def rows(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    work = get_object_or_404(evaluations_of(actor.team), pk=id)
    if (found := results.findings_of(work)) is None:
        raise Http404
    return show(request, actor, "parts/row_table.html", table=_table(request, work, found))


def _table(request: HttpRequest, work: Generation, found: Findings) -> RowTable:
    names = [item.name for item in work.answerers.all()]
    filters = {"all": Filter("All", results.condition("all"), "show=all")}
    if found.kind and len(names) > 1:
        filters["different"] = Filter("Different", results.condition("different"), "show=different")
    # A score below 1 is wrong only where 1 is the most.
    for place, name in enumerate(names if found.is_right_or_wrong or found.kind == "json" else []):
        label = f"Wrong: {name}" if len(names) > 1 else "Wrong"
        filters[f"wrong_{place}"] = Filter(label, results.condition("wrong", place), f"show=wrong&model={place}")

    def read(data: Any) -> tuple[EvaluatedRow, list[Any]]:
        row = EvaluatedRow.model_validate(data)
        return row, list(zip(names, row.replies, strict=True))

    urls = (
        reverse("evaluation-rows", args=[work.id]),
        f"/api/v1/evaluations/{work.id}/rows/csv",
        f"evaluations/{work.id}",
    )
    return RowTable(work.predictions.all(), read, filters, found.metric, found.is_right_or_wrong, *urls, request.GET)
