"""What a team's jobs get where they say nothing."""

from django.db import transaction
from pydantic import Field

from tuneyard.common.schema import Settings
from tuneyard.jobs.models import Quota
from tuneyard.platform import audit
from tuneyard.platform.auth.permissions import require_owner
from tuneyard.platform.models import Membership
from tuneyard.spec.job import MOST_HOURS


class JobDefaults(Settings):
    max_hours: float | None = Field(None, gt=0, le=MOST_HOURS)
    """For `resources.max_hours`. Null for no limit."""


def of(team_id: str) -> JobDefaults:
    return JobDefaults(max_hours=Quota.of(team_id).default_max_hours)


@transaction.atomic
def change(actor: Membership, defaults: JobDefaults) -> None:
    """Jobs that have been submitted keep theirs."""
    require_owner(actor)
    Quota.objects.update_or_create(team=actor.team, defaults={"default_max_hours": defaults.max_hours})
    audit.record(actor, "job_defaults.change", actor.team, **defaults.model_dump())
