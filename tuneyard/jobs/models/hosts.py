from typing import Any

from django.db import models
from django.utils import timezone

from tuneyard.jobs.models.work import GpuWork, Work
from tuneyard.platform.models import id_field


class Host(GpuWork):
    """One base model, loaded for one team's interactive runs and chats. It ends when they have been idle a while.

    Until then its `idempotency_key` names its region and weights, so a team has one host of them at a time.
    """

    NOUN = "host"
    # What it saves belongs to its runs.
    HAS_FILES = False

    id = id_field(NOUN)
    is_loaded = models.BooleanField(default=False)
    # An endpoint keeps it loaded, however idle, and it gives way to no job.
    is_warm = models.BooleanField(default=False, db_index=True)
    used_at = models.DateTimeField(default=timezone.now)
    # Rises whenever there is something new for its supervisor, which wakes that one's poll.
    version = models.BigIntegerField(default=0)
    last_delivery = models.BigIntegerField(default=0)

    @classmethod
    def fields_on_entering(cls, status: Work.Status) -> dict[str, Any]:
        # The row stays after its end, and must not keep a checkpoint from being deleted.
        released = {"idempotency_key": "", "base_weights": None, "is_warm": False} if status in cls.ENDED else {}
        return super().fields_on_entering(status) | {"is_loaded": False} | released
