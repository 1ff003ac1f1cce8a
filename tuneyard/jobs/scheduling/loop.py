"""The scheduler has its own process, so that scheduling and lease expiry never wait behind a slow task."""

import logging
import threading
import time

from django.db import connections
from django.utils import timezone

from tuneyard.common.liveness import mark_alive
from tuneyard.jobs.attempts import leases, lifecycle
from tuneyard.jobs.endpoints import warm
from tuneyard.jobs.interactive import maintenance
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.jobs.sweeps import rounds
from tuneyard.jobs.validation_queue import claims
from tuneyard.jobs.webhooks.dispatcher import Dispatcher
from tuneyard.platform.celery import send_to_server
from tuneyard.platform.web.garbage import shorten_collections
from tuneyard.spec import tasks

logger = logging.getLogger(__name__)

PASS_SECONDS = 0.2
RECOVERY_SECONDS = 2
CLEAN_UP_SECONDS = 60


def run_forever() -> None:
    shorten_collections()
    # Not a Celery task, where a webhook that hangs would hold up validations.
    threading.Thread(target=Dispatcher().run_forever, name="webhooks", daemon=True).start()
    recovered_at, cleaned_at = 0.0, time.monotonic()
    while True:
        try:
            schedule(timezone.now())
            if time.monotonic() - recovered_at > RECOVERY_SECONDS:
                recovered_at = time.monotonic()
                claims.resend_overdue(timezone.now())
                mark_alive()
                lifecycle.expire_leases(leases.current_time())
                maintenance.reconcile(timezone.now())
                warm.reconcile(timezone.now())
                rounds.send_due(timezone.now())
            if time.monotonic() - cleaned_at > CLEAN_UP_SECONDS:
                cleaned_at = time.monotonic()
                send_to_server(tasks.CLEAN_UP, "")
        except Exception:
            logger.exception("A scheduling pass failed")
            connections.close_all()
            time.sleep(RECOVERY_SECONDS)
        time.sleep(PASS_SECONDS)
