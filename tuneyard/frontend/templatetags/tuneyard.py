"""How numbers, times and statuses read on every page."""

import json
from datetime import datetime
from typing import Any

from django import template
from django.middleware.csrf import get_token
from django.templatetags.static import static
from django.urls import reverse
from django.utils.html import format_html, format_html_join

from tuneyard.common.sizes import size_text
from tuneyard.frontend.job_kinds import presentation
from tuneyard.jobs.chat.names import tuned_name
from tuneyard.jobs.models import Job
from tuneyard.jobs.storage.sources import Source
from tuneyard.platform.auth import permissions
from tuneyard.platform.auth.sessions import TEAM_FIELD, current_membership
from tuneyard.platform.tokens import new_id
from tuneyard.platform.web import sent_forms
from tuneyard.spec.dataset import Problem, by_level
from tuneyard.spec.verdict_text import figure_text

register = template.Library()
register.filter("is_planned", lambda job: presentation(job).is_planned)
register.filter(permissions.may_cancel)


@register.filter
def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        parts = [(days, "d"), (hours, "h")] if days else [(hours, "h"), (minutes, "min")]
    else:
        parts = [(minutes, "min"), (seconds if minutes < 10 else 0, "s")]
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 s"


@register.filter
def seconds_until(start: datetime | None, end: datetime | None) -> float | None:
    return (end - start).total_seconds() if start and end else None


@register.filter
def figure(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    return figure_text(value)


@register.filter
def size(byte_count: int | None) -> str:
    return "–" if byte_count is None else size_text(byte_count)


def percent(share: Any) -> str:
    return f"{share:.0%}" if isinstance(share, int | float) else "–"


@register.filter
def moment(value: datetime | None) -> str:
    """The script on the page rewrites it in the viewer's zone."""
    if value is None:
        return "–"
    return format_html('<time datetime="{}">{} UTC</time>', value.isoformat(), f"{value:%Y-%m-%d %H:%M}")


@register.filter
def ago(value: datetime | None) -> str:
    """The script on the page rewrites it as "5 minutes ago", and gives the viewer's own time on hover."""
    if value is None:
        return "–"
    return format_html('<time datetime="{}" data-ago>{} UTC</time>', value.isoformat(), f"{value:%Y-%m-%d %H:%M}")


@register.simple_tag(takes_context=True)
def nav_link(context: template.RequestContext, route: str, label: str, *, exact: bool = False) -> str:
    """Marked as current on its page, and unless `exact` on the pages under it."""
    url, here = reverse(route), context.request.path
    is_current = here == url or (not exact and here.startswith(f"{url}/"))
    return format_html('<a href="{}" aria-current="{}">{}</a>', url, "page" if is_current else "false", label)


@register.simple_tag(takes_context=True)
def session_team(context: template.RequestContext) -> str:
    """For a page that is open to anyone, and so has no `actor`."""
    membership = current_membership(context.request)
    return membership.team_id if membership else ""


@register.simple_tag(takes_context=True)
def page_address(context: template.RequestContext) -> str:
    return sent_forms.page_address(context.request)


@register.simple_tag(takes_context=True)
def form_fields(context: template.RequestContext) -> str:
    """For each plain form of a signed-in page, so that it acts once, and on the team that it was drawn for."""
    actor = context.get("actor")
    fields = {
        "csrfmiddlewaretoken": get_token(context.request),
        TEAM_FIELD: actor.team_id if actor else "",
        "form_key": new_id("form"),
        "drawn_at": page_address(context),
    }
    return format_html_join("", '<input type="hidden" name="{}" value="{}">', fields.items())


@register.simple_tag
def preload_modules(*names: str) -> str:
    """So that a script's imports are fetched together, and not one after another."""
    paths = [(static(f"tuneyard/{name}.js"),) for name in names]
    return format_html_join("\n", '<link rel="modulepreload" href="{}">', paths)


@register.filter
def badge(status: str) -> str:
    return format_html('<span class="badge {}">{}</span>', status, status.capitalize())


@register.filter
def method_name(method: str) -> str:
    return "Interactive run" if method == Job.INTERACTIVE else method.upper()


@register.filter
def tuning_name(kind: str) -> str:
    return {"lora": "LoRA", "qlora": "QLoRA"}.get(kind, kind)


@register.filter
def model_name(source: Source) -> str:
    return tuned_name(source.job, source.checkpoint)


@register.filter
def without_middle(name: str) -> str:
    """Models' names often differ only at their ends."""
    return name if len(name) <= 56 else f"{name[:31]}…{name[-24:]}"


@register.filter
def pairs(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    """For keys that users choose: in a template, `mapping.items` would find a key named `items`."""
    return list(mapping.items())


@register.filter
def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


@register.filter
def largest(items: list[Any], attribute: str) -> float:
    return max(item[attribute] if isinstance(item, dict) else getattr(item, attribute) for item in items)


@register.filter
def weightiest(problems: list[Problem]) -> list[Problem]:
    """Errors first, and within a level the totals before the single lines."""
    return sorted(problems, key=lambda problem: (by_level(problem), problem.line is not None))


@register.filter
def minus(value: int, other: int) -> int:
    return value - other
