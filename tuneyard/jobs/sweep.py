"""The server task, once a minute, that clears away whatever a crash, a lost message or a user has left behind."""

import logging
import shutil
from datetime import datetime

from django.conf import settings
from django.contrib.sessions.models import Session

from tuneyard.jobs import discards, receipts, retention
from tuneyard.jobs.datasets import expiry, unordered_uploads, uploads
from tuneyard.jobs.interactive import upkeep
from tuneyard.jobs.models import Discard, Export, Job, Work
from tuneyard.jobs.webhooks import outbox
from tuneyard.platform.models import Invitation
from tuneyard.spec.errors import TuneyardError

logger = logging.getLogger(__name__)

# Of each kind in one sweep, since validations wait for the same processes.
_MOST = 100


def sweep(now: datetime) -> None:
    uploads.delete_abandoned(now)
    unordered_uploads.expire(now)
    expiry.delete_expired(now)
    receipts.delete_old(now)
    outbox.delete_old(now)
    upkeep.clean_up(now)
    for discard_id in Discard.objects.filter(due_at__lte=now).order_by("due_at").values_list("pk", flat=True)[:_MOST]:
        discards.purge(discard_id, now)
    _tidy_what_was_missed()
    _clear_scratch(now)
    Session.objects.filter(expire_date__lt=now).delete()
    Invitation.objects.filter(expires_at__lt=now).delete()


def _tidy_what_was_missed() -> None:
    unreachable: set[str] = set()
    for kind in (Job, Export):
        # At random, so that one team's lost bucket cannot keep the others' turn from coming.
        untidy = kind.objects.filter(is_tidy=False, status__in=Work.ENDED).order_by("?")
        for work_id, storage_id in untidy.values_list("pk", "storage")[:_MOST]:
            try:
                if storage_id not in unreachable:
                    retention.tidy(work_id)
            except TuneyardError as error:
                logger.warning("Could not tidy %s yet: %s", work_id, error.message)
                unreachable.add(storage_id)


def _clear_scratch(now: datetime) -> None:
    """Of validations that were killed."""
    before = (now - discards.LONGEST_WRITE).timestamp()
    for folder in (settings.HOME / "tmp").glob("*"):
        try:
            if max(path.stat().st_mtime for path in (folder, *folder.rglob("*"))) < before:
                shutil.rmtree(folder)
        except FileNotFoundError:
            continue  # Its task is alive, and clearing up.
