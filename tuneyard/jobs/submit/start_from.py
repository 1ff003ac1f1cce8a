"""`start_from`: a job that goes on from another job's result or checkpoint."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tuneyard.common.errors import FieldError
from tuneyard.data.seen_prompts import SEEN_PROMPTS, Hashes, parse_seen
from tuneyard.jobs.models import Checkpoint, Job, JobInput
from tuneyard.jobs.storage.sources import Source, find_source, require_model
from tuneyard.jobs.storage.stores import open_store
from tuneyard.jobs.submit.model_templates import find_template
from tuneyard.platform.models import Membership
from tuneyard.spec.job import JobSpec
from tuneyard.spec.manifest import StoredFile
from tuneyard.spec.preflight import Preflight, PreflightProblem

_ADAPTER_SHAPE = ("rank", "alpha", "target_modules", "train_vision")


def find_start(actor: Membership, spec: JobSpec) -> Source | None:
    """The new job takes `job.model` from this, so that it has the same revision whatever the Hub has now."""
    if spec.start_from is None:
        return None
    start = find_source(actor.team, spec.start_from, "start_from")
    model, template = start.job.model, find_template(spec.model)
    if model.name not in (spec.model, template and template.hub_id):
        raise FieldError("model", f"The job starts from {start}, which is a {model.name}. Set model to {model.name}.")
    require_model(start, actor.user, "start_from")
    return start


def pin_start(job: Job, start: Source) -> None:
    """While `job.stored_spec` still holds only what the user set."""
    if (region := start.job.region_id) != job.region_id:
        where = f"The weights of {start} are stored in {region}, and the job is to run in {job.region_id}."
        raise FieldError("start_from", f"{where} Set resources.region to {region}, and copy the data there.")
    if not start.is_adapter:
        job.base_weights = start.checkpoint
        return
    job.base_weights, job.start_adapter = start.job.base_weights, start.checkpoint
    if job.spec.tuning.is_adapter:
        job.stored_spec["tuning"] = _inherit(job.stored_spec.get("tuning", {}), start)


def seen_prompts(job: Job) -> Hashes:
    """The prompts that the job's starting weights were trained on."""
    return parse_seen(b"".join(map(stored_prompts, filter(None, [job.start_adapter, job.base_weights]))))


@lru_cache(maxsize=4)
def stored_prompts(start: Checkpoint) -> bytes:
    file = _record_of_prompts(start)
    return open_store(start.work.storage.bucket).read(f"{start.prefix}/{file.name}", 0, file.size) if file else b""


def _record_of_prompts(weights: Checkpoint) -> StoredFile | None:
    return next((file for file in weights.manifest.files if file.name == SEEN_PROMPTS), None)


def check_held_out(job: Job, inputs: list[JobInput], report: Preflight) -> Iterator[PreflightProblem]:
    """Warn if the starting weights may have seen the held-out rows. Only release 0.1.0's weights do not record that."""
    if job.spec.evaluation.dataset or not report.evaluation_rows:
        return
    # By the original file's hash, so that a copy or a second upload counts.
    trained_by = {
        sha256: ancestor
        for ancestor in _ancestors_without_a_record(job)
        for sha256 in ancestor.inputs.filter(for_evaluation=False).values_list("dataset__sha256", flat=True)
    }
    for dataset in (item.dataset for item in inputs):
        if dataset.sha256 and (ancestor := trained_by.get(dataset.sha256)):
            yield PreflightProblem(
                level="warning",
                dataset=dataset.name,
                message=f"The starting weights were already trained on this file, in '{ancestor.name}'. They may have "
                "seen the held-out rows, which flatters the verdict and early stopping. "
                "Set evaluation.dataset to rows that no earlier job trained on.",
            )


def _ancestors_without_a_record(job: Job) -> Iterator[Job]:
    while (start := job.start) and start.job:
        job = start.job
        if not _record_of_prompts(start):
            yield job


def _inherit(given: dict[str, Any], start: Source) -> dict[str, Any]:
    inherited = start.job.spec.tuning.model_dump(include=set(_ADAPTER_SHAPE))
    for name in _ADAPTER_SHAPE:
        if name in given and _unordered(given[name]) != _unordered(inherited[name]):
            raise FieldError(
                f"tuning.{name}",
                f"The job goes on training the adapter from {start}, which has {name}: {inherited[name]}. "
                f"Leave tuning.{name} out, or choose full tuning, which merges the adapter in.",
            )
    return given | inherited


def _unordered(value: Any) -> Any:
    return set(value) if isinstance(value, list) else value
