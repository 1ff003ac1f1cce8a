"""Sums over a long history, which the periodic clean-up works out so that no request has to.

A short history is summed at each request, and so is always exact.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from django.db.models import Count, Sum
from django.utils import timezone

from tuneyard.jobs.models import WORK_MODELS, Attempt, Checkpoint, Tally

LONG_HISTORY = 2000
MOST_LISTED = 20
# An older one means that the clean-up is not running.
_FRESH_FOR = timedelta(minutes=5)
_ATTEMPTS = "attempts"

Counted = tuple[int, Any]
"""How many rows there were, and the sums as JSON."""


def checkpoints(team_id: str, *, exact: bool = False) -> dict[str, Any]:
    """A team's bytes `by_storage` and then by kind of work, and for the regions' stores `total` and `largest`."""
    return dict(_read(team_id, exact=exact))


def ended_attempts() -> dict[tuple[str, ...], int]:
    """By kind and outcome."""
    return {(kind, outcome): count for kind, outcome, count in _read(_ATTEMPTS)}


def count_again() -> None:
    for key in Tally.objects.values_list("key", flat=True):
        _read(key, exact=True)


def _read(key: str, *, exact: bool = False) -> Any:
    kept, now = Tally.objects.filter(key=key).first(), timezone.now()
    if kept and not exact and now - kept.counted_at < _FRESH_FOR:
        return kept.sums
    count: Callable[[], Counted] = _count_attempts if key == _ATTEMPTS else partial(_count_checkpoints, key)
    rows, sums = count()
    if rows >= LONG_HISTORY:
        Tally.objects.update_or_create(key=key, defaults={"sums": sums, "counted_at": now})
    elif kept:
        kept.delete()
    return sums


def _count_attempts() -> Counted:
    found = list(Attempt.objects.exclude(ended_at=None).values_list("kind", "outcome").annotate(Count("pk")).order_by())
    return sum(count for *_, count in found), found


def _count_checkpoints(team_id: str) -> Counted:
    rows, by_storage, by_owner = 0, defaultdict[str, Counter[str]](Counter), Counter[str]()
    for noun in (model.NOUN for model in WORK_MODELS if model.HAS_FILES):
        stored = Checkpoint.objects.filter(**{f"{noun}__storage__team": team_id})
        sums = stored.values_list(noun, f"{noun}__storage", f"{noun}__storage__bucket__team").annotate(Sum("size"))
        for owner, storage, buckets_team, size in sums.order_by():
            rows += 1
            by_storage[storage][noun] += size
            by_owner[owner] += size * (buckets_team is None)
    return rows, {
        "by_storage": by_storage,
        "total": by_owner.total(),
        "largest": dict(by_owner.most_common(MOST_LISTED)),
    }
