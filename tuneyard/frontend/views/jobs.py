"""The job page, its parts and its log."""

from functools import cache
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse, QueryDict, StreamingHttpResponse
from django.shortcuts import get_object_or_404
from pydantic import Field

from tuneyard.common.errors import TuneyardError
from tuneyard.common.schema import Settings, parse
from tuneyard.frontend import job_log
from tuneyard.frontend.job_kinds import presentation
from tuneyard.frontend.job_machines import machine_rows
from tuneyard.frontend.job_predictions import PredictionsView
from tuneyard.frontend.job_progress import Progress
from tuneyard.frontend.setting_texts import by_section, setting_texts
from tuneyard.frontend.views.base import member_page, show
from tuneyard.frontend.views.exports import exports_of
from tuneyard.jobs.lifecycle import end_reasons
from tuneyard.jobs.models import Job, Rollout
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.storage.sources import Source
from tuneyard.jobs.submit.trackers import TRACKERS
from tuneyard.platform.models import Membership
from tuneyard.platform.web.streaming import download
from tuneyard.spec.events import Evaluated

_LISTED_CHECKPOINTS = 50


class LogQuery(Settings):
    q: str = Field("", max_length=200)
    before: int | None = Field(None, ge=0, lt=2**63)
    after: int = Field(0, ge=0, lt=2**63)


def _context(request: HttpRequest, actor: Membership, id: str) -> dict[str, Any]:
    """Values that cost a query are functions, so that only the parts which show them pay for it."""
    job = get_object_or_404(actor.team.jobs.select_related("team", "model", "created_by", "storage", "trial"), pk=id)
    result = cache(lambda: checkpoints.result_of(job))
    verdict = cache(lambda: job.evaluation and Evaluated.model_validate(job.evaluation))
    newest = cache(lambda: list(checkpoints.newest_first(job)[:_LISTED_CHECKPOINTS]))
    return {
        "job": job,
        "progress": Progress(job),
        "kind": presentation(job),
        "can_resume": presentation(job).can_resume(job),
        "is_adapter": job.spec.tuning.is_adapter,
        "trackers": [(TRACKERS[name].label, url) for name, url in job.tracker_urls.items()],
        "verdict": verdict,
        "predictions": lambda: (found := verdict()) and found.task and PredictionsView(job, found.task, request.GET),
        "rollouts": lambda: _rollouts(job, request.GET),
        "result": result,
        "stored": lambda: [Source(job, checkpoint) for checkpoint in (result(), *newest()) if checkpoint],
        "most_listed": _LISTED_CHECKPOINTS,
        "best": lambda: checkpoints.best_of(newest()),
        "exports": lambda: exports_of(job),
        "machines": lambda: machine_rows(job),
        "attempts": lambda: end_reasons.history(job),
        "inputs": job.inputs.select_related("dataset"),
        "settings": lambda: job.spec.model_dump(mode="json", exclude_none=True),
        "sections": lambda: by_section(setting_texts(job)),
    }


def _rollouts(job: Job, asked: QueryDict) -> Rollout | None:
    """Those of `step` or the nearest before it, or the next after `after`, or else the latest."""
    stored = job.rollouts.all()
    try:
        if "step" in asked:
            return stored.filter(step__lte=int(asked.get("step", ""))).last() or stored.first()
        return stored.filter(step__gt=int(asked.get("after", ""))).first() or stored.last()
    except ValueError:
        return stored.last()


@member_page
def job_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    context = _context(request, actor, id)
    job: Job = context["job"]
    # The stream goes on from exactly this event, so nothing is missed and nothing comes twice.
    log = job_log.page(job, before=job.last_event + 1)
    state = {"id": job.id, "lastEvent": job.last_event, "hasEnded": job.has_ended, "log": log}
    return show(request, actor, "jobs/page.html", state=state, **context)


@member_page
def part(request: HttpRequest, actor: Membership, id: str, template: str) -> HttpResponse:
    return show(request, actor, template, **_context(request, actor, id))


@member_page
def log_lines(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    job = get_object_or_404(actor.team.jobs.only("team"), pk=id)
    try:
        asked = parse(LogQuery, request.GET.dict())
    except TuneyardError as error:
        return JsonResponse({"error": {"message": error.message}}, status=400)
    return JsonResponse(job_log.page(job, search=asked.q, before=asked.before, after=asked.after))


@member_page
def log_file(request: HttpRequest, actor: Membership, id: str) -> StreamingHttpResponse:
    job = get_object_or_404(actor.team.jobs, pk=id)
    return download(job_log.as_file(job), "text/plain; charset=utf-8", f"{job.id}.log")
