"""Giving a job that is not running another number of machines, on which it goes on from its checkpoint."""

from typing import cast

from django.db.models import F

from tuneyard.common.errors import ConflictError, FieldError
from tuneyard.data.preflight.report import memory_check
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import retries, states
from tuneyard.jobs.models import Job, Queue
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.submit.base_models import description_folder
from tuneyard.jobs.submit.drafts import Draft
from tuneyard.jobs.submit.validation import hardware_of
from tuneyard.spec.combinations import supported_strategies, why_unsupported
from tuneyard.spec.preflight import Preflight


def set_machines(job: Job, machines: int) -> None:
    """Its batch size and strategy stay, so it learns the same but for rounding."""
    if machines == job.machines:
        return
    _require_at_rest(job)
    job.machines = job.stored_spec["resources"]["machines"] = machines
    spec, model_folder = job.spec, description_folder(job.model, job.created_by)
    if not supported_strategies(spec, job.all_gpus, job.gpu_type.is_cpu):
        [cause, *_] = why_unsupported(spec, job.all_gpus, job.gpu_type.is_cpu).fields.values()
        raise FieldError(
            "machines", f"{cause.partition('. ')[0]}, and the job's settings cannot change. Choose another number."
        )
    limits.require_allowed(job)
    hardware = hardware_of(Draft(job, [], list(job.judges.all())), model_folder)
    memory = memory_check(spec, model_folder, hardware, Preflight.model_validate(job.preflight).longest_row)
    # Its checkpoint is of no use to another strategy or optimizer, which the check would fall back on.
    if memory.optimizer != (spec.training.optimizer or "adamw") or any(
        item.level == "error" for item in memory.problems
    ):
        raise FieldError("machines", f"The job would not fit in the memory of {job.devices}. Give it more machines.")
    with states.locked(job.id) as current:
        _require_at_rest(cast(Job, current))
        job.row.update(machines=machines, stored_spec=job.stored_spec)
        events.log(job.id, f"The job is now to run with {job.devices}.")
        # A scheduling pass that has read the old number must not start it.
        Queue.objects.update(version=F("version") + 1)


def _require_at_rest(job: Job) -> None:
    is_waiting = job.status in (Job.Status.QUEUED, Job.Status.PAUSED) or job.is_resumable
    if not is_waiting or job.kind_name != "job" or job.as_trial or job.attempts.filter(ended_at=None).exists():
        raise ConflictError(
            "Only a job that waits, is paused or can be resumed can change its machines, and not a sweep's trial. "
            "If it runs, pause it, and wait until its checkpoint is stored."
        )
    files = (file.name for checkpoint in retries.usable_checkpoints(job) for file in checkpoint.manifest.files)
    if any(name.startswith("optimizer-") for name in files):
        raise ConflictError(
            "This job's checkpoints hold one part of the optimizer for each GPU, as ZeRO's do, so it can go on only "
            "with as many. A new job with `start_from` can have another number, with a fresh optimizer."
        )
