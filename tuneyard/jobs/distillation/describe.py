"""Where a teacher's dataset comes from, and how far it has come."""

from django.db.models import Max

from tuneyard.jobs.models import Dataset, Distillation, Generation
from tuneyard.spec import api


def answered_so_far(making: Distillation) -> int:
    """The prompts whose replies are saved."""
    if (work := making.dataset.made_by) is None or making.dataset.size is not None:
        return making.so_far.answered
    return work.checkpoints.aggregate(most=Max("step"))["most"] or 0


def origin_of(dataset: Dataset) -> api.Origin | None:
    if (making := getattr(dataset, "distillation", None)) is None:
        return None
    counts = making.so_far.model_copy(update={"answered": answered_so_far(making)})
    return api.Origin(
        **dict(counts),
        teacher=making.teacher,
        source_name=making.source_name,
        source_sha256=making.source_sha256,
        spec=making.stored_spec,
        price=making.spec.price_of(counts.input_tokens, counts.output_tokens),
    )


def progress_of(dataset: Dataset) -> tuple[float, str]:
    """Of any dataset, with what it waits for."""
    own = dataset.validation_progress, dataset.waiting_reason
    making = getattr(dataset, "distillation", None)
    if making is None or dataset.size is not None or dataset.status != Dataset.Status.VALIDATING:
        return own
    if work := dataset.made_by:
        usual = "Checking the prompts" if work.status == Generation.Status.VALIDATING else "Waiting for the teacher"
        return own if work.has_ended else (work.progress, work.waiting_reason or work.doing or usual)
    counts = making.so_far
    doing = (
        f"{counts.answered:,} of {counts.prompts:,} prompts are answered" if counts.prompts else "Checking the prompts"
    )
    return max(own[0], counts.answered / max(1, counts.prompts)), dataset.waiting_reason or doing
