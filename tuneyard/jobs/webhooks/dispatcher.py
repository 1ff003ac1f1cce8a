"""Sends the deliveries that are due, each from a thread of its own. Only the dispatcher's thread uses the database."""

import logging
import threading
import time
from datetime import datetime, timedelta
from queue import SimpleQueue

from django.db import connections
from django.db.models import Min, Q
from django.utils import timezone

from tuneyard.jobs.models import Webhook, WebhookDelivery
from tuneyard.jobs.webhooks import tries
from tuneyard.platform.models import Membership

logger = logging.getLogger(__name__)

CLAIM = timedelta(minutes=1)
POLL_SECONDS = 0.5
_MAX_AT_ONCE = 256
_PAUSE_AFTER_FAULT_SECONDS = 2


class Dispatcher:
    """Each webhook has one try at a time, so a receiver that hangs delays only its own messages."""

    def __init__(self) -> None:
        self.busy_webhooks: set[str] = set()
        self._finished: SimpleQueue[tuple[WebhookDelivery, tries.Outcome]] = SimpleQueue()
        self._wake = threading.Event()

    def run_forever(self) -> None:
        while True:
            try:
                self._wake.clear()
                self.step(timezone.now())
                self._wake.wait(POLL_SECONDS)
            except Exception:
                logger.exception("Could not dispatch webhooks")
                connections.close_all()
                time.sleep(_PAUSE_AFTER_FAULT_SECONDS)

    def step(self, now: datetime) -> None:
        while not self._finished.empty():
            delivery, outcome = self._finished.get()
            self.busy_webhooks.discard(delivery.webhook_id)
            tries.record(delivery, outcome, now)
        due = WebhookDelivery.objects.filter(due_at__lte=now)
        confirmed = Webhook.objects.filter(Q(confirmed_by__in=Membership.managing()) | Q(recipient__is_active=True))
        idle = due.filter(webhook__in=confirmed.exclude(pk__in=self.busy_webhooks))
        longest_waiting = idle.values_list("webhook").annotate(since=Min("due_at")).order_by("since")
        for webhook_id, _ in longest_waiting[: _MAX_AT_ONCE - len(self.busy_webhooks)]:
            if first := due.filter(webhook=webhook_id).select_related("webhook__recipient").order_by("due_at").first():
                self._start(first, now)

    def _start(self, delivery: WebhookDelivery, now: datetime) -> None:
        """It stays pending until its answer is recorded, so a process that dies meanwhile loses nothing."""
        if WebhookDelivery.objects.filter(pk=delivery.pk, due_at=delivery.due_at).update(due_at=now + CLAIM):
            delivery.due_at = now + CLAIM
            threading.Thread(target=self._send, args=[delivery], name="webhook", daemon=True).start()
            self.busy_webhooks.add(delivery.webhook_id)

    def _send(self, delivery: WebhookDelivery) -> None:
        self._finished.put((delivery, tries.send(delivery)))
        self._wake.set()
