"""A fine-tuning job's events, newest first."""

import re

from django.http import HttpResponse
from rest_framework.request import Request

from tuneyard.api.openai.base import Cursor, listing, no_such_cursor, seconds
from tuneyard.api.openai.job_metrics import of_verdict, renamed, scores_by_step
from tuneyard.api.openai.jobs import JobView
from tuneyard.common.schema import Json
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Event, Job
from tuneyard.spec.events import Evaluated
from tuneyard.spec.verdict_text import lead

_EVENTS_PER_PAGE = 20
_LEVELS = {"warning": "warn", "error": "error", "failed": "error"}
# Scripts look for OpenAI's words for success, and read its line for a step.
_STATUSES = {
    "validating": "Validating the files",
    "queued": "The job is queued",
    "running": "The job has started",
    "paused": "The job is paused",
    "succeeded": "The job has successfully completed",
    "failed": "The job has failed",
    "cancelled": "The job is cancelled",
}


class Events(JobView):
    def get(self, request: Request, id: str) -> HttpResponse:
        job, cursor = self.find(id), self.query(Cursor)
        history, limit = job.events.order_by("-number"), cursor.limit or _EVENTS_PER_PAGE
        if cursor.after:
            # By its number alone, since a resumed job forgets the steps that it runs again.
            if not (place := re.fullmatch(rf"event_{job.id}_([0-9]{{1,18}})", cursor.after)):
                raise no_such_cursor(cursor.after)
            history = history.filter(number__lt=place[1])
        found = list(history[: limit + 1])
        steps = [event.step for event in found if event.step is not None] or [0]
        scores = scores_by_step(events.scores(job).filter(step__range=(min(steps), max(steps))))
        return listing((_event_object(job, event, scores) for event in found[:limit]), has_more=len(found) > limit)


def _event_object(job: Job, event: Event, scores: dict[int, Json]) -> Json:
    message, data = _step(job, event, scores) if event.type == "step" else _described(event)
    return {
        "id": f"event_{job.id}_{event.number}",
        "object": "fine_tuning.job.event",
        "created_at": seconds(event.time),
        "level": _LEVELS.get(event.data.get("level") or event.data.get("status"), "info"),
        "type": "metrics" if event.type == "step" else "message",
        "message": message,
        "data": data,
    }


def _step(job: Job, event: Event, scores: dict[int, Json]) -> tuple[str, Json]:
    step = event.data["step"]
    data = {"step": step, "total_steps": job.total_steps, "train_mean_token_accuracy": None}
    data |= renamed(event.data["metrics"]) | scores.get(step, {})
    figures = [
        f"{label} {metric}={data[name]:.2f}"
        for part, label in (("train", "training"), ("valid", "validation"))
        for metric in ("loss", "accuracy", "reward")
        if (name := f"{part}_{metric}") in data
    ]
    return f"Step {step}/{job.total_steps}: {', '.join(figures)}", data


def _described(event: Event) -> tuple[str, Json]:
    data = event.data
    match event.type:
        case "status":
            return _STATUSES[data["status"]], {}
        case "log":
            return data["message"], {}
        case "waiting" | "early_stop":
            return data["reason"] or "The job has stopped waiting", {}
        case "phase":
            return data["phase"].replace("_", " ").capitalize(), {}
        case "plan":
            return f"Training steps {data['first_step']} to {data['total_steps']}", {}
        case "score":
            step = data["step"]
            scored = {"step": step} | scores_by_step([event])[step]
            return f"Validation {data['metric']} at step {step}: {data['value']:.4g}", scored
        case "checkpoint":
            return f"The {data['kind']} of step {data['step']} is stored", {}
        case "evaluation":
            verdict, found = data["verdict"].replace("_", " "), lead(Evaluated.model_validate(data))
            figures = f"{found.metric} {found.baseline:.4g} before and {found.tuned:.4g} after"
            return f"Verdict: {verdict}, with {figures} on {found.rows} validation rows", of_verdict(data)
        case "tracker":
            return f"Logging to {data['url'] or data['tracker']}", {}
    return event.type.replace("_", " ").capitalize(), data
