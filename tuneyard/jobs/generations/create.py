"""Making a generation: its models' weights, its device, and its rows in the database."""

from django.db import transaction

from tuneyard.common.errors import FieldError
from tuneyard.data.memory import GIB
from tuneyard.data.memory.host import least_host_bytes
from tuneyard.jobs.datasets.create import begin_validation, lock_datasets
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Answerer, Dataset, Generation, Storage
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.sources import Source, lock_checkpoints
from tuneyard.jobs.validation_queue.claims import request_validation
from tuneyard.spec.worker import CPU


def take_weights(item: Answerer, source: Source) -> None:
    job = item.job = source.job
    item.name = job.name if source.is_result else f"{job.name} at step {source.step}"
    item.model, item.template_options = job.model, job.spec.training.template_options
    if source.is_adapter:
        item.base_weights, item.adapter = job.base_weights, source.checkpoint
    else:
        item.base_weights = source.checkpoint


def require_room(item: Answerer, region: str, gpu_type: str, field: str, fix: str, judges_gib: float = 0) -> None:
    offered = next(offer.memory_gib for offer in registry.availability(region) if offer.gpu_type == gpu_type)
    if 0 < offered < (needed := least_host_bytes(item.model.parameters, cpu=gpu_type == CPU) / GIB + judges_gib):
        name = item.name + ", with the judge," * bool(judges_gib)
        cause = f"{name} takes at least {needed:,.0f} GiB, and one {gpu_type} device has {offered:,.0f}."
        raise FieldError(field, f"{cause} {fix}")


def place(work: Generation, dataset: Dataset, first: Answerer, storage: Storage, gpu_type: str) -> None:
    """Refuses what the team's quotas do not allow."""
    work.dataset, work.dataset_name = dataset, dataset.name[:200]
    work.options, work.skip_bad_rows = dataset.options, dataset.skip_bad_rows
    work.model, work.base_weights = first.model, first.base_weights
    work.storage, work.region_id, work.gpu_type_id, work.gpus = storage, storage.region_id, gpu_type, 1
    limits.require_allowed(work)
    limits.require_storage_space(storage)


@transaction.atomic
def save(work: Generation, answerers: list[Answerer]) -> None:
    assert work.dataset is not None
    lock_checkpoints(list({weights for item in answerers for weights in item.weights}), "models")
    if work.dataset._state.adding:
        begin_validation(work.dataset)
    else:
        lock_datasets([work.dataset], "dataset")
    work.save()
    for item in answerers:
        item.generation = work
    Answerer.objects.bulk_create(answerers)
    events.status(work.id, work.status)
    request_validation(Generation, work.id)
