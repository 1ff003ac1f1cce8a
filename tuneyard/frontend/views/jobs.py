"""The list of jobs, and the job page."""

import json
from functools import cache
from typing import Any

from django.contrib.humanize.templatetags.humanize import ordinal
from django.db.models.fields.json import KT
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404

from tuneyard.frontend.views.base import member_page, page_of, show
from tuneyard.frontend.views.exports import exports_of
from tuneyard.jobs import checkpoints, end_reasons, events
from tuneyard.jobs.models import Job, Rollout
from tuneyard.jobs.scheduling.places import queue_place
from tuneyard.jobs.sources import Source
from tuneyard.jobs.trackers import TRACKERS
from tuneyard.platform.models import Membership
from tuneyard.spec.events import Evaluated

_LOG_LINES = 1000
_CHART_POINTS = 2000
_LISTED_CHECKPOINTS = 50

PHASES = {
    "downloading_model": "Downloading the model",
    "downloading_data": "Fetching the data",
    "loading": "Loading the model",
    "training": "Training",
    "saving": "Saving",
    "evaluating": "Comparing with the base model",
    "uploading": "Uploading to storage",
}


@member_page
def job_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    jobs = actor.team.jobs.select_related("model", "created_by").defer("stored_spec", "preflight", "evaluation")
    page = page_of(request, jobs.annotate(verdict=KT("evaluation__verdict")).order_by("-created_at"))
    return show(request, actor, "jobs/list.html", page=page, is_live=any(not job.has_ended for job in page))


def _context(request: HttpRequest, actor: Membership, id: str) -> dict[str, Any]:
    """What costs a query is a function, which runs only for the parts that show it."""
    job = get_object_or_404(actor.team.jobs.select_related("team", "model", "created_by", "storage"), pk=id)
    return {
        "job": job,
        "activity": _activity(job),
        "can_resume": _can_resume(job),
        "is_adapter": job.spec.tuning.is_adapter,
        "trackers": [(TRACKERS[name].label, url) for name, url in job.tracker_urls.items()],
        "verdict": lambda: job.evaluation and Evaluated.model_validate(job.evaluation),
        "rollouts": lambda: _rollouts(job, request.GET),
        "result": lambda: checkpoints.result_of(job),
        "stored": cache(lambda: _stored(job)),
        "best": lambda: checkpoints.best_of(job),
        "exports": lambda: exports_of(job),
        "attempts": lambda: end_reasons.history(job),
        "inputs": job.inputs.select_related("dataset"),
        "settings": lambda: json.dumps(job.spec.model_dump(exclude_none=True), indent=2),
    }


def _stored(job: Job) -> list[Source]:
    stored = [checkpoints.result_of(job), *checkpoints.newest_first(job)[:_LISTED_CHECKPOINTS]]
    return [Source(job, checkpoint) for checkpoint in stored if checkpoint]


def _rollouts(job: Job, asked: QueryDict) -> Rollout | None:
    """Those of `step` or the nearest before it, or the next after `after`, or else the latest."""
    stored = job.rollouts.all()
    try:
        if "step" in asked:
            return stored.filter(step__lte=int(asked.get("step", ""))).last() or stored.first()
        return stored.filter(step__gt=int(asked.get("after", ""))).first() or stored.last()
    except ValueError:
        return stored.last()


def _can_resume(job: Job) -> bool:
    # A run that is only idle comes back with its next call.
    is_paused = job.status == Job.Status.PAUSED and (not job.is_interactive or job.run.is_paused)
    return is_paused or job.is_resumable


def _activity(job: Job) -> str:
    match job.status:
        case Job.Status.VALIDATING:
            return "Checking the data with the model's tokenizer. No GPU is held meanwhile."
        case Job.Status.QUEUED:
            reason, place = job.waiting_reason or "Waiting for a worker.", queue_place(job)
            queue = f"the queue for {job.gpu_type_id} in {job.region_id}"
            return f"{reason} It is {ordinal(place)} in {queue}." if place else reason
        case Job.Status.RUNNING if job.is_interactive:
            return "Loaded, and doing what its script asks."
        case Job.Status.PAUSED if job.is_interactive:
            return job.waiting_reason or "Paused."
        case Job.Status.RUNNING:
            return PHASES.get(job.phase, "Starting")
        case Job.Status.PAUSED:
            return "Paused. It continues from its last checkpoint when you resume it."
        case Job.Status.SUCCEEDED if job.stopped_early:
            return f"Stopped early. {job.early_stop_reason}"
    return job.get_status_display()


@member_page
def job_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    context = _context(request, actor, id)
    job: Job = context["job"]
    # The stream goes on from exactly this event, so nothing is missed and nothing comes twice.
    past = job.events.filter(number__lte=job.last_event)
    steps = (events.as_metrics(event) for event in past.filter(type="step").order_by("number").iterator())
    lines = past.exclude(type__in=["step", "score"]).order_by("-number")[:_LOG_LINES]
    state = {
        "id": job.id,
        "lastEvent": job.last_event,
        "hasEnded": job.has_ended,
        "isInteractive": job.is_interactive,
        "points": events.thin(steps, 1 + job.step // _CHART_POINTS, "reward" if job.method == "grpo" else "loss"),
        "scores": list(past.filter(type="score").order_by("number").values_list("data", flat=True)),
        "events": [events.as_dict(event) for event in reversed(lines)],
        "phases": PHASES,
    }
    return show(request, actor, "jobs/page.html", state=state, **context)


@member_page
def part(request: HttpRequest, actor: Membership, id: str, template: str) -> HttpResponse:
    return show(request, actor, template, **_context(request, actor, id))
