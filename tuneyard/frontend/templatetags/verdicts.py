"""A job's verdict on a page."""

from typing import Any

from django import template
from django.utils.html import format_html

from tuneyard.spec import verdict_text
from tuneyard.spec.verdict import SIDE_NAMES, SideScores, TaskScore, Verdict

register = template.Library()
register.filter("side_name", lambda side: SIDE_NAMES[side])
for name in ("lead", "headline", "summary", "certainty", "caveat", "explanation", "is_share"):
    register.filter(name, getattr(verdict_text, name))


@register.filter
def verdict_badge(verdict: Verdict) -> str:
    return format_html('<span class="badge {}">{}</span>', verdict, verdict.replace("_", " ").capitalize())


@register.filter
def metric_title(metric: str) -> str:
    return {"macro_f1": "Macro-F1", "valid_json": "Valid JSON"}.get(metric, metric.replace("_", " ").capitalize())


@register.filter
def score(value: float | None, metric: str) -> str:
    return "–" if value is None else verdict_text.score_text(value, metric)


@register.filter
def scores_by_metric(task: TaskScore) -> list[tuple[str, SideScores]]:
    return [(task.metric, task), *task.others.items()]


@register.filter
def listed_scores(job: Any) -> str:
    """For a job of `page_of_jobs`: the stronger baseline's score, and the tuned model's."""
    before, after, metric = job.base_score, job.tuned_score, job.verdict_metric
    if job.task_tuned is not None:
        scores = SideScores(base=job.task_base, prompted_base=job.task_prompted_base, tuned=job.task_tuned)
        before, after = scores.baseline, scores.tuned
    return f"{metric.replace('_', ' ')} {score(before, metric)} → {score(after, metric)}"
