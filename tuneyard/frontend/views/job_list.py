"""The list of jobs. Its search, filters and page are all in its address."""

from typing import Any, get_args

from django.db.models import F, QuerySet
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse

from tuneyard.common.errors import UserError
from tuneyard.common.schema import parse
from tuneyard.frontend.settings_form import nested
from tuneyard.frontend.views.base import PAGE_SIZE, member_page, show
from tuneyard.jobs.history import listing
from tuneyard.jobs.models import Job
from tuneyard.platform.models import Membership
from tuneyard.spec.methods import Method
from tuneyard.spec.verdict import SIDE_NAMES, Verdict

_MAX_TICKED = 100
_LARGE_COLUMNS = ("stored_spec", "preflight", "evaluation", "error", "latest_metrics", "openai_request")


def page_of_jobs(request: HttpRequest, jobs: QuerySet[Job], size: int = PAGE_SIZE) -> listing.Page:
    """With only what a row shows of each job's JSON."""
    jobs = jobs.select_related("model", "created_by").defer(*_LARGE_COLUMNS)
    jobs = jobs.annotate(
        verdict=KT("evaluation__verdict"),
        verdict_metric=Coalesce(KT("evaluation__task__metric"), KT("evaluation__metric")),
        base_score=F("evaluation__base"),
        tuned_score=F("evaluation__tuned"),
        **{f"task_{side}": F(f"evaluation__task__{side}") for side in SIDE_NAMES},
        tuning=KT("stored_spec__tuning__type"),
        error_message=KT("error__message"),
    )
    return listing.page(jobs, request.GET.get("before", ""), request.GET.get("after", ""), size)


@member_page
def job_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    wanted = nested(request.GET, listing.JobFilter.model_fields)
    context: dict[str, Any] = {"wanted": wanted}
    try:
        context["page"] = page_of_jobs(request, listing.matching(actor.team, parse(listing.JobFilter, wanted)))
    except UserError as error:
        context["error"] = error
    if "HX-Request" in request.headers:
        ticked = {id for id in request.headers.get("X-Ticked", "").split()[:_MAX_TICKED] if id.isprintable()}
        context["gone"] = ticked - set(actor.team.jobs.filter(pk__in=ticked).values_list("pk", flat=True))
        return show(request, actor, "job_list/rows.html", **context)
    people = set(actor.team.memberships.values_list("user__username", flat=True))
    return show(
        request,
        actor,
        "job_list/page.html",
        statuses=Job.Status,
        methods=[*get_args(Method), Job.INTERACTIVE],
        verdicts=[(verdict, verdict.replace("_", " ")) for verdict in get_args(Verdict)],
        # A link may name someone who has left.
        people=sorted((people | {request.GET.get("user", "")}) - {""}),
        **context,
    )
