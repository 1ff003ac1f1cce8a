"""How long a job will take, going by earlier jobs on the same GPU type."""

from statistics import median

from tuneyard.jobs.models import Job
from tuneyard.spec.preflight import Preflight

_JOBS_CONSULTED = 20
# Otherwise a new model would have the whole history searched for its like.
_JOBS_SEARCHED = 300


def _work_per_step(job: Job, preflight: Preflight) -> float:
    """Tokens times parameters, for each GPU. A DPO row's tokens are those of both of its sides."""
    spec = job.spec
    rows, tokens = spec.training.batch_size, preflight.tokens / max(1, preflight.train_rows)
    if spec.grpo:
        rows, tokens = rows * spec.grpo.group_size, tokens + spec.grpo.max_completion_tokens
    else:
        rows = min(rows, preflight.train_rows)
    # Full tuning also computes the weights' gradients: three matrix products for an adapter's two.
    products = 2 if spec.tuning.is_adapter else 3
    return rows * tokens * products * max(1, job.model.parameters) / job.all_gpus


def estimate_seconds(job: Job, preflight: Preflight) -> float | None:
    alike = Job.objects.filter(status=Job.Status.SUCCEEDED, gpu_type=job.gpu_type_id, method=job.method)
    recent = alike.order_by("-created_at").values("pk")[:_JOBS_SEARCHED]
    alike = Job.objects.filter(pk__in=recent, seconds_per_step__gt=0).select_related("model").order_by("-created_at")
    if (same_tuning := alike.filter(stored_spec__tuning__type=job.spec.tuning.type)).exists():
        alike = same_tuning
    # Speed is only roughly proportional to size, so the same model is the better guide where there is one.
    sized_alike = alike.filter(model__parameters__range=(job.model.parameters / 10, job.model.parameters * 10))
    earlier = alike.filter(model__name=job.model.name)[:_JOBS_CONSULTED] or sized_alike[:_JOBS_CONSULTED]
    paces = [
        other.seconds_per_step / work
        for other in earlier
        # A tower's work is not in the tokens.
        if other.spec.training.image_size == job.spec.training.image_size
        and other.seconds_per_step
        and (work := _work_per_step(other, Preflight.model_validate(other.preflight)))
    ]
    return median(paces) * _work_per_step(job, preflight) * preflight.steps if paces else None
