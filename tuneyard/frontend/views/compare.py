"""The page that compares jobs."""

from django.contrib import messages
from django.db.models import Prefetch
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from tuneyard.frontend.comparison import Compared, objections, setting_rows
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Job, JobInput
from tuneyard.platform.models import Membership

# As many as the charts have colours.
MAX_COMPARED = 8
_MAX_OFFERED = 50


def _address(ids: list[str]) -> str:
    return reverse("compare-jobs", query={"job": ids})


@member_page
def compare_page(request: HttpRequest, actor: Membership) -> HttpResponse:
    ids = list(dict.fromkeys(storable(id) for id in request.GET.getlist("job") if id))
    if len(ids) > MAX_COMPARED:
        messages.warning(request, f"At most {MAX_COMPARED} jobs can be compared. These are the first of {len(ids)}.")
        return redirect(_address(ids[:MAX_COMPARED]))
    inputs = Prefetch("inputs", JobInput.objects.select_related("dataset", "reading"))
    found = actor.team.jobs.select_related("model", "storage").prefetch_related(inputs).in_bulk(ids)
    if ids and not found:
        raise Http404
    jobs = [Compared(job, place) for place, job in enumerate(found[id] for id in ids if id in found)]
    kept = [item.job.id for item in jobs]
    rows = setting_rows(jobs)
    others = actor.team.jobs.filter(Job.LISTED).exclude(pk__in=kept)
    offered = others.order_by("-created_at").values("id", "name", "status")
    return show(
        request,
        actor,
        "jobs/compare.html",
        jobs=jobs,
        listed=[(item, _address([id for id in kept if id != item.job.id])) for item in jobs],
        missing_count=len(ids) - len(jobs),
        offered=offered[:_MAX_OFFERED] if len(jobs) < MAX_COMPARED else [],
        judged_count=sum(item.verdict is not None for item in jobs),
        objections=objections(jobs),
        differing=[row for row in rows if row.differs],
        alike=[row for row in rows if not row.differs],
    )
