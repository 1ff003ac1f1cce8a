"""What a team's owners can do with its webhooks. Nothing here looks a name up or opens a connection."""

import base64
import secrets
from datetime import timedelta
from typing import Any

import httpx
from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import ConflictError, NotFoundError
from tuneyard.jobs.models import Webhook, WebhookDelivery
from tuneyard.jobs.webhooks.outbox import new_delivery
from tuneyard.platform import audit
from tuneyard.platform.encryption import encrypt
from tuneyard.platform.models import Membership, Team
from tuneyard.platform.outside_urls import read_url
from tuneyard.spec.webhooks import FOR_PEOPLE, JOB_EVENT_TYPES, TEST_EVENT_TYPE, JobEventType, NewWebhook, WebhookChange

MAX_WEBHOOKS = 10
OLD_SECRET_LIFETIME = timedelta(hours=24)
_MAX_OLD_SECRETS = 10

_EXAMPLE_URL = "https://example.com/hooks/tuneyard"


@transaction.atomic
def create(actor: Membership, request: NewWebhook) -> tuple[Webhook, str]:
    """The secret is returned this once."""
    url, secret = read_url(request.url, _EXAMPLE_URL), _new_secret()
    team = Team.objects.select_for_update(no_key=True).get(pk=actor.team_id)
    if team.webhooks.count() >= MAX_WEBHOOKS:
        raise ConflictError(f"A team can have {MAX_WEBHOOKS} webhooks. Delete one first.")
    name, format = request.name or url.raw_host.decode()[:200], request.format or _format_for(url)
    events = _in_order(request.events or list(JOB_EVENT_TYPES if format == "standard" else FOR_PEOPLE))
    webhook = team.webhooks.create(
        name=name, events=events, format=format, encrypted_secret=encrypt(secret), **_url_columns(actor, url)
    )
    audit.record(actor, "webhook.create", webhook, origin=webhook.origin, events=" ".join(events))
    return webhook, secret


@transaction.atomic
def change(actor: Membership, webhook: Webhook, request: WebhookChange) -> None:
    columns: dict[str, Any] = request.model_dump(include={"name", "format", "enabled"}, exclude_none=True)
    if request.events:
        columns["events"] = _in_order(request.events)
    if request.url:
        columns |= _url_columns(actor, read_url(request.url, _EXAMPLE_URL))
    Webhook.objects.filter(pk=webhook.pk).update(**columns)
    vars(webhook).update(columns)
    if request.enabled is False:
        turn_off(webhook.pk)
    told = {key: columns[key] for key in columns if key not in ("encrypted_url", "confirmed_by_id")}
    audit.record(actor, "webhook.change", webhook, **told)


@transaction.atomic
def confirm(actor: Membership, webhook: Webhook) -> None:
    """Only a paused webhook can be confirmed. Confirming in advance would keep it going after its creator has left."""
    if webhook.paused:
        Webhook.objects.filter(pk=webhook.pk).update(confirmed_by=actor)
        webhook.confirmed_by = actor
        audit.record(actor, "webhook.confirm", webhook, origin=webhook.origin)


def turn_off(webhook_id: str) -> None:
    """Inside a transaction. Lock a webhook before its deliveries."""
    Webhook.objects.filter(pk=webhook_id).update(enabled=False)
    pending = WebhookDelivery.objects.filter(webhook=webhook_id, due_at__isnull=False)
    pending.update(status=WebhookDelivery.Status.FAILED, due_at=None)


@transaction.atomic
def replace_secret(actor: Membership, webhook: Webhook) -> str:
    """The old one signs too for a while, so that a receiver can change over without refusing a message."""
    secret, now, row = _new_secret(), timezone.now(), Webhook.objects.filter(pk=webhook.pk)
    if (current := row.select_for_update().first()) is None:
        raise NotFoundError("The webhook has just been deleted.")
    # Keep several old secrets. A caller whose reply was lost asks again, while the receiver still has the first.
    replaced = {"encrypted": current.encrypted_secret, "expires_at": (now + OLD_SECRET_LIFETIME).timestamp()}
    old_secrets = [*current.old_secrets_at(now), replaced][-_MAX_OLD_SECRETS:]
    row.update(encrypted_secret=encrypt(secret), old_secrets=old_secrets)
    audit.record(actor, "webhook.replace_secret", webhook)
    return secret


@transaction.atomic
def delete(actor: Membership, webhook: Webhook) -> None:
    audit.record(actor, "webhook.delete", webhook)
    Webhook.objects.select_for_update().filter(pk=webhook.pk).first()
    webhook.delete()


@transaction.atomic
def send_test(actor: Membership, webhook: Webhook) -> WebhookDelivery:
    delivery = new_delivery(webhook, TEST_EVENT_TYPE, None)
    delivery.save(force_insert=True)
    audit.record(actor, "webhook.test", webhook)
    return delivery


@transaction.atomic
def resend(actor: Membership, delivery: WebhookDelivery) -> None:
    afresh = {"status": WebhookDelivery.Status.PENDING, "due_at": timezone.now(), "failure_count": 0}
    WebhookDelivery.objects.filter(pk=delivery.pk).update(**afresh)
    vars(delivery).update(afresh)
    audit.record(actor, "webhook.resend", delivery.webhook, delivery=delivery.pk)


def _new_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def _format_for(url: httpx.URL) -> str:
    if url.host in ("hooks.slack.com", "hooks.slack-gov.com"):
        return "slack"
    # Azure's logic.azure.com is left out, since programs listen there too.
    return "teams" if url.host.endswith((".webhook.office.com", ".api.powerplatform.com")) else "standard"


def _in_order(events: list[JobEventType]) -> list[str]:
    return [kind for kind in JOB_EVENT_TYPES if kind in events]


def _url_columns(actor: Membership, url: httpx.URL) -> dict[str, Any]:
    origin = f"{url.scheme}://{url.netloc.decode()}"
    return {"encrypted_url": encrypt(str(url)), "origin": origin, "confirmed_by_id": actor.pk}
