from tuneyard.jobs.models.work import GpuWork
from tuneyard.platform.models import id_field


class Host(GpuWork):
    """One base model, loaded for one team's interactive runs and chats. It ends when they have been idle a while."""

    NOUN = "host"

    id = id_field(NOUN)
