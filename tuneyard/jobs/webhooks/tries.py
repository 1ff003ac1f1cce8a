"""One try of a delivery: signing it, sending it, and what follows from the answer."""

import json
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

import standardwebhooks
from django.conf import settings
from django.db import transaction
from django.utils import timezone

from tuneyard.common.errors import TuneyardError, UserError
from tuneyard.jobs.models import Webhook, WebhookDelivery
from tuneyard.jobs.webhooks import wording
from tuneyard.jobs.webhooks.management import turn_off
from tuneyard.jobs.webhooks.posting import Answer, post
from tuneyard.platform import audit, mail
from tuneyard.platform.encryption import decrypt
from tuneyard.spec.webhooks import TEST_EVENT_TYPE, WebhookMessage, WebhookTry

logger = logging.getLogger(__name__)

TRY_SECONDS = 15.0
BACK_OFF_SECONDS = (5, 60, 5 * 60, 30 * 60, 2 * 3600, 5 * 3600, 10 * 3600, 20 * 3600, 24 * 3600)
_MAX_RETRY_AFTER = 3600
_TRIES_KEPT = 20
_GONE = 410

Status = WebhookDelivery.Status


@dataclass(frozen=True)
class Outcome:
    entry: WebhookTry
    retry_after_seconds: int = 0


def send(delivery: WebhookDelivery) -> Outcome:
    """Uses no database, and raises nothing."""
    now, started, answer = timezone.now(), time.monotonic(), None
    try:
        answer = _hand_over(delivery, now)
        error = _complaint(answer.status_code) if answer else None
    except TuneyardError as failure:
        error = failure.message
    except Exception as failure:
        # Its text could hold the URL.
        logger.error("Sending %s failed with %s", delivery.id, type(failure).__name__)
        error = "The server failed while sending. Tell the operator."
    seconds = round(time.monotonic() - started, 3)
    entry = WebhookTry(time=now, seconds=seconds, status_code=answer.status_code if answer else None, error=error)
    return Outcome(entry, answer.retry_after_seconds if answer else 0)


def _hand_over(delivery: WebhookDelivery, now: datetime) -> Answer | None:
    webhook, body = delivery.webhook, delivery.body
    if webhook.format != "standard":
        told = wording.notice(WebhookMessage.model_validate_json(body))
        if webhook.recipient:
            mail.send(webhook.recipient.email, told.title, wording.email_body(told), delivery.id)
            return None
        body = json.dumps(wording.for_slack(told) if webhook.format == "slack" else wording.for_teams(told))
    url, headers = decrypt(webhook.encrypted_url), _headers(delivery, body, now)
    return post(url, headers, body.encode(), settings.ADDRESS_POLICY, TRY_SECONDS)


def _headers(delivery: WebhookDelivery, body: str, now: datetime) -> dict[str, str]:
    webhook = delivery.webhook
    secrets = [decrypt(webhook.encrypted_secret)]
    for old in webhook.old_secrets_at(now):
        # It may have been replaced just because the server's key has changed.
        with suppress(UserError):
            secrets.append(decrypt(old["encrypted"]))
    signatures = [standardwebhooks.Webhook(secret).sign(delivery.id, now, body) for secret in secrets]
    return {
        "Content-Type": "application/json",
        "User-Agent": "Tuneyard-Webhooks",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }


def _complaint(status_code: int) -> str | None:
    if 200 <= status_code < 300:
        return None
    if 300 <= status_code < 400:
        return f"The receiver answered {status_code}, and redirects are not followed. Give its final URL."
    if status_code == _GONE:
        return f"The receiver answered {_GONE} Gone, which turns the webhook off."
    return f"The receiver answered {status_code}. It must answer 2xx."


@transaction.atomic
def record(claimed: WebhookDelivery, outcome: Outcome, now: datetime) -> None:
    webhook = Webhook.objects.select_for_update().filter(pk=claimed.webhook_id).first()
    delivery = WebhookDelivery.objects.select_for_update().filter(pk=claimed.pk).first()
    if webhook is None or delivery is None:
        return
    delivery.tries = [*delivery.tries, outcome.entry.model_dump(mode="json")][-_TRIES_KEPT:]
    # Otherwise it has meanwhile been sent again by hand, given up, or taken over by another process.
    if delivery.due_at == claimed.due_at:
        _conclude(delivery, outcome, now, webhook.enabled)
    elif outcome.entry.error is None and delivery.due_at is None:
        delivery.status = Status.SUCCEEDED
    delivery.save()
    if outcome.entry.status_code == _GONE and webhook.encrypted_url == claimed.webhook.encrypted_url:
        turn_off(webhook.pk)
        audit.record(None, "webhook.turn_off", webhook, team=webhook.team, status_code=_GONE)


def _conclude(delivery: WebhookDelivery, outcome: Outcome, now: datetime, is_on: bool) -> None:
    waits = BACK_OFF_SECONDS if is_on and json.loads(delivery.body)["type"] != TEST_EVENT_TYPE else ()
    if outcome.entry.error is None:
        delivery.status, delivery.due_at = Status.SUCCEEDED, None
    elif delivery.failure_count >= len(waits):
        delivery.status, delivery.due_at = Status.FAILED, None
    else:
        wait = max(waits[delivery.failure_count], min(outcome.retry_after_seconds, _MAX_RETRY_AFTER))
        delivery.due_at = now + timedelta(seconds=wait * random.uniform(1, 1.1))
        delivery.failure_count += 1
