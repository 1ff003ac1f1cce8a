"""From a user's JobSpec to a job that is not saved yet. Submission and the quick preflight both start here."""

from dataclasses import dataclass
from typing import Any, get_args

from tuneyard.jobs import fleet
from tuneyard.jobs.base_models import resolve_model
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.datasets.create import ReadSettings, find_dataset, hub_dataset
from tuneyard.jobs.datasets.readings import find_reading, is_usable
from tuneyard.jobs.model_templates import template_defaults
from tuneyard.jobs.models import Dataset, Job, JobInput, Storage
from tuneyard.jobs.storages import default_storage, find_region, find_storage
from tuneyard.platform.models import Membership, Secret
from tuneyard.spec.base import suggest
from tuneyard.spec.dataset import DataReport
from tuneyard.spec.errors import FieldError
from tuneyard.spec.job import HubDataset, JobSpec, Resources, TrainingMethod


@dataclass
class Draft:
    job: Job
    inputs: list[JobInput]

    @property
    def data_is_read(self) -> bool:
        return all(item.dataset.status != Dataset.Status.VALIDATING for item in self.inputs)


def draft_job(actor: Membership, spec: JobSpec) -> Draft:
    references = [(reference, "datasets") for reference in spec.datasets]
    if spec.evaluation.dataset:
        references.append((spec.evaluation.dataset, "evaluation.dataset"))
    sources = [(_find_source(actor, reference, field), field) for reference, field in references]
    storage = _choose_storage(actor, spec.resources, [source for source, _ in sources if isinstance(source, Dataset)])
    inputs = [_input(actor, storage, source, field) for source, field in sources]
    gpu_type, gpus = _choose_gpus(spec.resources, storage.region_id)
    model = resolve_model(spec.model, actor.user.secret(Secret.Kind.HUB))

    given = spec.model_dump(exclude_unset=True, exclude_none=True)
    given["name"] = spec.name or f"{model.name.rpartition('/')[2]} on {inputs[0].dataset.name}"[:200]
    given["model"] = model.name
    given["datasets"] = [item.dataset.id for item in inputs if not item.for_evaluation]
    given["resources"] = {"gpu_type": gpu_type, "gpus": gpus, "region": storage.region_id, "storage": storage.id}
    if spec.evaluation.dataset:
        given["evaluation"]["dataset"] = inputs[-1].dataset.id
    job = Job(team=actor.team, created_by=actor.user, name=given["name"], stored_spec=given, model=model)
    job.storage, job.region_id, job.gpu_type_id, job.gpus = storage, storage.region_id, gpu_type, gpus
    draft = Draft(job, inputs)
    if draft.data_is_read:
        freeze(draft)
    return draft


def _find_source(actor: Membership, reference: str | HubDataset, field: str) -> Dataset | HubDataset:
    if isinstance(reference, HubDataset):
        return reference
    if catalog.find_built_in(reference):
        return HubDataset(hub=reference)
    return find_dataset(actor.team, reference, field)


def _choose_storage(actor: Membership, resources: Resources, datasets: list[Dataset]) -> Storage:
    region = find_region(resources.region, "resources.region") if resources.region else None
    if resources.storage:
        storage = find_storage(actor.team, resources.storage, "resources.storage")
        if region and storage.region != region:
            where = f"The storage {storage.name} is in {storage.region}, and the job is to run in {region}."
            raise FieldError("resources.storage", f"{where} Choose or create a storage in {region}.")
        return storage
    if datasets and region in (None, datasets[0].storage.region):
        return datasets[0].storage
    return default_storage(actor.team, region, "resources.storage")


def _input(actor: Membership, storage: Storage, source: Dataset | HubDataset, field: str) -> JobInput:
    dataset = source if isinstance(source, Dataset) else hub_dataset(actor, storage, source, ReadSettings(), field)
    if dataset.storage.region_id != storage.region_id:
        raise FieldError(
            field,
            f"{dataset.name} is stored in {dataset.storage.region_id}, and the job is to run in {storage.region_id}. "
            f"Copy it there first, on its page or with POST /api/v1/datasets/{dataset.id}/copy.",
        )
    return JobInput(
        dataset=dataset,
        for_evaluation=field != "datasets",
        options=dataset.options,
        skip_bad_rows=dataset.skip_bad_rows,
    )


def _choose_gpus(resources: Resources, region: str) -> tuple[str, int]:
    offers = fleet.availability(region)
    if wanted := resources.gpu_type:
        offer = next((offer for offer in offers if offer.gpu_type.lower() == wanted.lower()), None)
        why_not = f"There is no GPU type '{wanted}'. {suggest(wanted, [offer.gpu_type for offer in offers])}"
    else:
        offer = fleet.best_offer(offers)
        why_not = f"No worker has joined {region} yet. Start one, or name the GPU type to wait for."
    if offer is None:
        raise FieldError("resources.gpu_type", why_not)
    gpus = offer.largest_machine if resources.gpus == "all" else resources.gpus
    if not gpus:
        raise FieldError("resources.gpus", f"No {offer.gpu_type} worker has joined {region} yet. Give a number.")
    return offer.gpu_type, gpus


def freeze(draft: Draft) -> None:
    """Fill in the method and every default, and pin the rows that have already been read for that method."""
    job, given = draft.job, draft.job.spec
    for item in draft.inputs:
        if item.dataset.reading is None:
            require_usable(item, item.dataset.report)
    method = given.method or ("grpo" if given.grpo else _method_of(draft.inputs))
    spec = given.resolved(method, template_defaults(given.model, method))
    if spec.grpo and (replies := spec.training.batch_size * spec.grpo.group_size) % job.gpus:
        cause = f"A step's {replies} replies (batch size × group size) cannot be shared equally by {job.gpus} GPUs."
        raise FieldError("training.batch_size", f"{cause} Make the batch size a multiple of {job.gpus}.")
    for item in draft.inputs:
        item.options = item.options | {"method": method}
        if reading := find_reading(item.dataset, item.options):
            require_usable(item, reading.report)
            item.reading = reading
    job.method, job.stored_spec = method, spec.model_dump(mode="json")


def _method_of(inputs: list[JobInput]) -> Any:
    offered = set(get_args(TrainingMethod))
    shared = set(offered)
    for item in inputs:
        report = item.dataset.report
        require_usable(item, report)
        suited = {item.options["method"]} if "method" in item.options else set(report.methods)
        if not suited & offered:
            raise FieldError("datasets", f"{item.dataset.name} holds preference pairs. Jobs can train SFT and GRPO.")
        shared &= suited
    if len(shared) != 1:
        cause = "The data suits both SFT and GRPO." if shared else "The datasets suit different methods."
        raise FieldError("method", f"{cause} Set the method to sft or grpo.")
    return shared.pop()


def require_usable(item: JobInput, report: DataReport) -> None:
    if is_usable(report, item.skip_bad_rows):
        return
    errors = [problem for problem in report.problems if problem.level == "error"]
    listed = " ".join(f"Line {error.line}: {error.message}" if error.line else error.message for error in errors[:3])
    purpose = f" for {report.method.upper()}" if report.method else ""
    counted = f"{report.rows - report.valid:,} of {report.rows:,} rows are unusable{purpose}. " if report.rows else ""
    can_skip = report.complete and report.valid > 0
    fix = " Mend them, or choose to go on with the good rows (skip_bad_rows)." if can_skip else ""
    field = "evaluation.dataset" if item.for_evaluation else "datasets"
    raise FieldError(field, f"{item.dataset.name}: {counted}{listed}{fix}", code="invalid_dataset")
