"""`training.image_size`, which a job has exactly when its rows have images."""

from collections.abc import Callable
from pathlib import Path

from tuneyard.data.preflight.images import image_size_for
from tuneyard.jobs.models import JobInput
from tuneyard.jobs.submit.drafts import Draft

IMAGE_SIZE = "training.image_size"


def settle(draft: Draft, sample_with_images: Callable[[JobInput], Path | None]) -> dict[str, float]:
    """Puts it into the job's spec, unsaved. Returns it by its path, if it was chosen here."""
    job, training = draft.job, draft.job.stored_spec["training"]
    samples, given = list(filter(None, map(sample_with_images, draft.inputs))), training.get("image_size")
    # The starting weights have learned to read images at their own size.
    inherited = job.start and job.start.job and job.start.job.spec.training.image_size
    training["image_size"] = size = (given or inherited or image_size_for(samples)) if samples else None
    return {IMAGE_SIZE: size} if size and not given else {}
