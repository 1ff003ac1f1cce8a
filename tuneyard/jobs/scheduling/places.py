"""A waiting job's place in the queue."""

from django.db.models.fields.json import KeyTransform

from tuneyard.jobs.models import GpuWork, Queue


def queue_place(work: GpuWork) -> int | None:
    """From 1, among what waits for the same GPU type in the same region. None once it has been given devices."""
    if work.status != GpuWork.Status.QUEUED:
        return None
    place: int | None = Queue.objects.values_list(KeyTransform(work.pk, "places"), flat=True).first()
    return place
