"""The server task, once a minute, that clears away whatever a crash, a lost message or a user has left behind."""

import shutil
from datetime import datetime
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib.sessions.models import Session
from django.db.models import QuerySet

from tuneyard.jobs.cleanup import outages, retention, trash
from tuneyard.jobs.datasets import expiry, unordered_uploads, uploads
from tuneyard.jobs.interactive import maintenance
from tuneyard.jobs.models import WORK_MODELS, TrashedFolder, Work
from tuneyard.jobs.quotas import tallies
from tuneyard.jobs.submit import retry_keys
from tuneyard.jobs.webhooks import outbox
from tuneyard.platform.models import Invitation

# Per kind and clean-up. Validations share these processes, so a clean-up must stay short.
_BATCH_SIZE = 100


def clean_up(now: datetime) -> None:
    outbox.announce_blocked(now)
    uploads.delete_abandoned(now)
    unordered_uploads.expire(now)
    expiry.delete_expired(now)
    retry_keys.delete_old(now)
    outbox.delete_old(now)
    tallies.count_again()
    maintenance.clean_up(now)
    for folder_id, _ in _next_batch(TrashedFolder.objects.filter(due_at__lte=now), now):
        trash.purge(folder_id, now)
    for model in (model for model in WORK_MODELS if model.HAS_FILES):
        untidy = model.objects.filter(is_tidy=False, status__in=Work.ENDED)
        for work_id, storage_id in _next_batch(untidy, now):
            outages.unless_unavailable(storage_id, now, partial(retention.tidy, work_id))
    _clear_scratch(now)
    Session.objects.filter(expire_date__lt=now).delete()
    Invitation.objects.filter(expires_at__lt=now).delete()


def _next_batch(rows: QuerySet[Any], now: datetime) -> list[tuple[str, str]]:
    """Pairs of id and storage id. The order is random, so that a folder that cannot be deleted blocks no other."""
    reachable = rows.exclude(storage__in=outages.unavailable_storages(now))
    return list(reachable.order_by("?").values_list("pk", "storage")[:_BATCH_SIZE])


def _clear_scratch(now: datetime) -> None:
    """Delete the temporary folders of validations that were killed."""
    before = (now - trash.MAX_WRITE_TIME).timestamp()
    for folder in (settings.HOME / "tmp").glob("*"):
        try:
            if max(path.stat().st_mtime for path in (folder, *folder.rglob("*"))) < before:
                shutil.rmtree(folder)
        except FileNotFoundError:
            continue  # Its task is alive, and clearing up.
