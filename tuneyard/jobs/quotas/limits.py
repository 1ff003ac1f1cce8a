"""Refusing what a team's quota could never allow. The scheduler keeps the limits that waiting can meet."""

from datetime import date

from django.template.defaultfilters import pluralize
from django.utils import timezone

from tuneyard.common.errors import FieldError, UserError
from tuneyard.common.sizes import size_text
from tuneyard.jobs.models import GpuWork, Quota, Storage
from tuneyard.jobs.quotas import usage

_CODE = "quota_exceeded"
_ASK = "ask a site admin to raise the quota"


def require_allowed(work: GpuWork) -> None:
    """For a job or a host, before it is saved."""
    quota = Quota.of(work.team_id)
    if quota.gpus == 0 or quota.gpu_hours == 0:
        raise UserError(f"Your team's quota allows no GPU time. To run anything, {_ASK}.", code=_CODE)
    if quota.gpus is not None and work.all_gpus > quota.gpus:
        cause = f"This takes {work.all_gpus} GPUs, and your team's quota is {quota.gpus} at once."
        if work.machines > 1:
            raise FieldError("resources.machines", f"{cause} Ask for fewer machines or GPUs, or {_ASK}.", code=_CODE)
        fewer = f"{quota.gpus}{pluralize(quota.gpus, ', or fewer')}"
        raise FieldError("resources.gpus", f"{cause} Set gpus to {fewer}, or {_ASK}.", code=_CODE)
    if work.priority > GpuWork.Priority.NORMAL and not quota.high_priority:
        message = "Your team may not use the high priority. Choose normal, or ask a site admin to allow it."
        raise FieldError("resources.priority", message, code=_CODE)


def require_hours(team_id: str) -> None:
    """Refuse at once if the hours are used up. A job can wait for next month, but an interactive caller cannot."""
    limit, now = Quota.of(team_id).gpu_hours, timezone.now()
    if limit is not None and usage.gpu_use(team_id, now).total_hours >= limit:
        raise UserError(hours_used_up(limit, usage.month_of(now)[1]), code=_CODE)


def hours_used_up(limit: float, renews_on: date) -> str:
    cause = f"Your team has used this month's {limit:,g} GPU-hour{pluralize(limit)}."
    return f"{cause} Wait until 1 {renews_on:%B} (UTC), or {_ASK}."


def require_storage_space(storage: Storage, size: int = 0) -> None:
    """Call this before storing anything new. `size` is how many bytes it is known to add."""
    if storage.bucket.team_id or (limit := Quota.of(storage.team_id).storage_bytes) is None:
        return
    room = limit - max(size, 1)
    # Counted again before a refusal, so that deleting something helps at once.
    if (
        usage.stored(storage.team_id).total > room
        and (stored := usage.stored(storage.team_id, exact=True).total) > room
    ):
        more = f", and this adds {size_text(size)}" if size else ""
        cause = f"Your team stores {size_text(stored)} under a quota of {size_text(limit)}{more}."
        fix = f"Delete jobs or datasets (the usage page lists the largest), use a bucket of your own, or {_ASK}."
        raise UserError(f"{cause} {fix}", code=_CODE)
