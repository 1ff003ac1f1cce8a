"""The scheduler's own process, so that scheduling and the lease sweep never wait behind a slow task."""

import logging
import time

from django.conf import settings
from django.db import connections
from django.utils import timezone

from tuneyard.jobs import attempts, claims
from tuneyard.jobs.scheduling.passes import schedule
from tuneyard.spec.liveness import mark_alive

logger = logging.getLogger(__name__)

PASS_SECONDS = 0.2
SWEEP_SECONDS = 2


def run_forever() -> None:
    healthy_since, swept_at = time.monotonic(), 0.0
    while True:
        try:
            schedule(timezone.now())
            if time.monotonic() - swept_at > SWEEP_SECONDS:
                swept_at = time.monotonic()
                claims.resend_overdue(timezone.now())
                mark_alive()
                # Workers could not renew while we or the database were away, so they get a full lease to do it.
                if swept_at - healthy_since > settings.LEASE_SECONDS:
                    attempts.expire_leases(timezone.now())
        except Exception:
            logger.exception("A scheduling pass failed")
            connections.close_all()
            time.sleep(SWEEP_SECONDS)
            healthy_since = time.monotonic()
        time.sleep(PASS_SECONDS)
