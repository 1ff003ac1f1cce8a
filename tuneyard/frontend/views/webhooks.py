"""A team's webhooks and their delivery logs, for its owners."""

from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone
from django.views.decorators.http import require_http_methods, require_POST

from tuneyard.common.errors import FieldError, UserError
from tuneyard.common.schema import parse
from tuneyard.frontend.views.base import owner_page, page_of, show
from tuneyard.jobs.models import Webhook
from tuneyard.jobs.webhooks import management
from tuneyard.jobs.webhooks.dispatcher import CLAIM
from tuneyard.jobs.webhooks.outbox import describe_delivery
from tuneyard.platform.models import Membership
from tuneyard.spec.webhooks import FOR_PEOPLE, JOB_EVENT_TYPES, NewWebhook, WebhookChange

_SOON = CLAIM + timedelta(seconds=10)


def _find(actor: Membership, id: str) -> Webhook:
    return get_object_or_404(actor.team.webhooks, pk=id)


def _typed(posted: QueryDict) -> dict[str, Any]:
    texts = {name: text for name in ("name", "url", "format") if (text := posted.get(name, "").strip())}
    return texts | {"events": posted.getlist("events")}


def _with_events(typed: dict[str, Any]) -> dict[str, Any]:
    if not typed["events"]:
        raise FieldError("events", "Choose at least one event.")
    return typed


def _list_page(request: HttpRequest, actor: Membership, **context: Any) -> HttpResponse:
    webhooks = actor.team.webhooks.order_by("-created_at")
    rows = [(webhook, webhook.deliveries.order_by("-created_at").first()) for webhook in webhooks]
    context = {"typed": {"events": FOR_PEOPLE}} | context
    return show(request, actor, "webhooks/list.html", rows=rows, event_types=JOB_EVENT_TYPES, **context)


@require_http_methods(["GET", "HEAD", "POST"])
@owner_page
def webhook_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    if request.method != "POST":
        return _list_page(request, actor)
    typed = _typed(request.POST)
    try:
        webhook, secret = management.create(actor, parse(NewWebhook, _with_events(typed)))
    except UserError as error:
        return _list_page(request, actor, typed=typed, error=error)
    if webhook.format != "standard":
        management.send_test(actor, webhook)
        return redirect("webhook", webhook.id)
    # No redirect, since the secret would have to be stored readably to survive one.
    return _list_page(request, actor, secret=secret, secret_of=webhook)


@require_http_methods(["GET", "HEAD", "POST"])
@owner_page
def webhook_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    webhook, error = _find(actor, id), None
    typed = {"name": webhook.name, "events": webhook.events, "format": webhook.format, "enabled": webhook.enabled}
    if request.method == "POST":
        typed = _typed(request.POST) | {"enabled": "enabled" in request.POST}
        try:
            management.change(actor, webhook, parse(WebhookChange, _with_events(typed)))
            messages.success(request, "The webhook is saved.")
            return redirect("webhook", id)
        except UserError as refusal:
            error = refusal
    page = page_of(request, webhook.deliveries.order_by("-created_at"))
    deliveries, soon = [describe_delivery(delivery) for delivery in page], timezone.now() + _SOON
    return show(
        request,
        actor,
        "webhooks/page.html",
        webhook=webhook,
        typed=typed,
        error=error,
        event_types=JOB_EVENT_TYPES,
        page=page,
        deliveries=deliveries,
        is_changing=not webhook.paused
        and any(delivery.next_try_at and delivery.next_try_at < soon for delivery in deliveries),
    )


@require_POST
@owner_page
def confirm(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    management.confirm(actor, _find(actor, id))
    messages.success(request, "The webhook goes on. Replace its secret if whoever set it up may still have that.")
    return redirect("webhook", id)


@require_POST
@owner_page
def replace_secret(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    webhook = _find(actor, id)
    return _list_page(request, actor, secret=management.replace_secret(actor, webhook), secret_of=webhook)


@require_POST
@owner_page
def send_test(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    management.send_test(actor, _find(actor, id))
    return redirect("webhook", id)


@require_POST
@owner_page
def resend(request: HttpRequest, actor: Membership, id: str, delivery_id: str) -> HttpResponse:
    management.resend(actor, get_object_or_404(_find(actor, id).deliveries, pk=delivery_id))
    messages.success(request, "The message is being sent again.")
    return redirect("webhook", id)


@require_POST
@owner_page
def delete(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    webhook = _find(actor, id)
    management.delete(actor, webhook)
    messages.success(request, f"The webhook “{webhook.name}” is deleted.")
    return redirect("webhooks")
