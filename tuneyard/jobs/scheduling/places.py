"""A waiting job's place in the queue."""

from django.db.models.fields.json import KeyTransform

from tuneyard.jobs.models import GpuWork, Job, Operation, Queue


def queue_place(work: GpuWork) -> int | None:
    """From 1, among what waits for the same GPU type in the same region. None once it has been given devices."""
    if work.status != GpuWork.Status.QUEUED:
        return None
    queued_id: str | None = work.pk
    if isinstance(work, Job) and work.is_interactive:
        queued_id = Operation.objects.filter(run=work.pk, ended_at=None).values_list("host", flat=True).first()
    if queued_id is None:
        return None
    place: int | None = Queue.objects.values_list(KeyTransform(queued_id, "places"), flat=True).first()
    return place
