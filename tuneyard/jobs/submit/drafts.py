"""From a user's JobSpec to a job that is not saved yet. Submission and the quick preflight both start here."""

import json
from dataclasses import dataclass

from tuneyard.common.errors import FieldError
from tuneyard.common.schema import suggest
from tuneyard.data.chat.grammar import require_enforceable
from tuneyard.data.model.config import ModelConfig
from tuneyard.data.model.layers import adapted_layers, read_layers
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.datasets.create import find_dataset, hub_dataset
from tuneyard.jobs.datasets.readings import find_reading, is_usable
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.models import Dataset, Job, JobInput, Judge, Storage
from tuneyard.jobs.quotas import defaults as team_defaults
from tuneyard.jobs.quotas import limits
from tuneyard.jobs.storage.storages import default_storage, find_region, find_storage
from tuneyard.jobs.submit import auto_settings, environments, judges
from tuneyard.jobs.submit.base_models import description_folder, resolve_model
from tuneyard.jobs.submit.model_templates import model_defaults
from tuneyard.jobs.submit.reward_trials import require_runnable
from tuneyard.jobs.submit.start_from import find_start, pin_start
from tuneyard.platform.models import Membership
from tuneyard.rewards.scorer import missing_beside_replies, needs_answer, needs_original
from tuneyard.spec.combinations import require_supported
from tuneyard.spec.dataset import DataReport
from tuneyard.spec.job import HubDataset, JobSpec, Resources
from tuneyard.spec.methods import METHODS, Method


@dataclass
class Draft:
    job: Job
    inputs: list[JobInput]
    judges: list[Judge]

    @property
    def data_is_read(self) -> bool:
        return all(item.dataset.status != Dataset.Status.VALIDATING for item in self.inputs)


def draft_job(actor: Membership, spec: JobSpec, *, for_preview: bool = False, like: Job | None = None) -> Draft:
    """`like` is the job that `spec` was copied from, whose model revision and read options the draft keeps."""
    references = [(reference, "datasets") for reference in spec.datasets]
    if spec.evaluation.dataset:
        references.append((spec.evaluation.dataset, "evaluation.dataset"))
    sources = [(find_data(actor, reference, field), field) for reference, field in references]
    start = find_start(actor, spec)
    homes = [source.storage for source, _ in sources if isinstance(source, Dataset)]
    storage = choose_storage(actor, spec.resources, next(iter(homes), start.job.storage if start else None))
    inputs = [data_input(actor, storage, source, field) for source, field in sources]
    if like:
        _read_as(like, inputs)
    gpu_type, gpus = choose_gpus(spec.resources, storage.region_id)
    pinned = start.job if start else like
    model = pinned.model if pinned else resolve_model(spec.model, actor.user, for_preview=for_preview)
    if spec.tuning.is_adapter and spec.tuning.target_modules != "all":
        folder = description_folder(model, actor.user)
        adapted_layers(spec.tuning, ModelConfig.read(folder).model_type, read_layers(folder))
    if spec.grpo:
        require_runnable(spec.grpo.rewards)
        environments.require_playable(spec.environment, spec.grpo.rewards)
        if spec.grpo.json_schema:
            require_enforceable(json.loads(spec.grpo.json_schema), "grpo.json_schema")
    require_runnable(spec.evaluation.metrics or [], "evaluation.metrics")
    rewards = {
        "grpo.rewards": spec.grpo.rewards if spec.grpo else [],
        "evaluation.metrics": spec.evaluation.metrics or [],
    }
    judging = judges.draft(actor, rewards, judges.Place(storage.region_id, gpu_type))

    given = spec.model_dump(exclude_unset=True, exclude_none=True)
    given["name"] = spec.name or f"{model.name.rpartition('/')[2]} on {inputs[0].dataset.name}"[:200]
    given["model"] = model.name
    given["datasets"] = [item.dataset.id for item in inputs if not item.for_evaluation]
    chosen = {"gpu_type": gpu_type, "gpus": gpus, "region": storage.region_id, "storage": storage.id}
    usual = team_defaults.of(actor.team_id).model_dump(exclude_none=True)
    given["resources"] = usual | given.get("resources", {}) | chosen
    if spec.evaluation.dataset:
        given["evaluation"]["dataset"] = inputs[-1].dataset.id
    if start and spec.training.template_options is None and (options := start.job.spec.training.template_options):
        given["training"] = given.get("training", {}) | {"template_options": options}
    job = Job(team=actor.team, created_by=actor.user, name=given["name"], stored_spec=given, model=model)
    job.storage, job.region_id, job.gpu_type_id, job.gpus = storage, storage.region_id, gpu_type, gpus
    job.priority, job.preemptible = Job.Priority[spec.resources.priority.upper()], spec.resources.preemptible
    job.machines = spec.resources.machines
    job.auto_settings = auto_settings.left_out(spec)
    limits.require_allowed(job)
    limits.require_storage_space(storage)
    if start:
        pin_start(job, start)
    draft = Draft(job, inputs, judging)
    if draft.data_is_read:
        freeze(draft)
    elif method := spec.method or spec.implied_method:
        with_defaults(job, method)  # Raises for bad settings, without waiting for the data.
    return draft


def find_data(actor: Membership, reference: str | HubDataset, field: str) -> Dataset | HubDataset:
    if isinstance(reference, HubDataset):
        return reference
    if catalog.find_built_in(reference):
        return HubDataset(hub=reference)
    return find_dataset(actor.team, reference, field)


def choose_storage(actor: Membership, resources: Resources, nearest: Storage | None) -> Storage:
    """`nearest` holds the job's first dataset, or else the weights that it starts from."""
    region = find_region(resources.region, "resources.region") if resources.region else None
    if resources.storage:
        storage = find_storage(actor.team, resources.storage, "resources.storage")
        if region and storage.region != region:
            where = f"The storage {storage.name} is in {storage.region}, and the job is to run in {region}."
            raise FieldError("resources.storage", f"{where} Choose or create a storage in {region}.")
        return storage
    if nearest and region in (None, nearest.region):
        return nearest
    return default_storage(actor.team, region, "resources.storage")


def data_input(actor: Membership, storage: Storage, source: Dataset | HubDataset, field: str) -> JobInput:
    dataset = source if isinstance(source, Dataset) else hub_dataset(actor, storage, source, None, field)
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


def _read_as(job: Job, inputs: list[JobInput]) -> None:
    for item, earlier in zip(inputs, job.inputs.all(), strict=True):
        item.options, item.skip_bad_rows = earlier.options, earlier.skip_bad_rows
        item.reading = find_reading(item.dataset, item.options)


def choose_gpus(resources: Resources, region: str) -> tuple[str, int]:
    offers = registry.availability(region)
    if wanted := resources.gpu_type:
        offer = next((offer for offer in offers if offer.gpu_type.lower() == wanted.lower()), None)
        why_not = f"There is no GPU type '{wanted}'. {suggest(wanted, [offer.gpu_type for offer in offers])}"
    else:
        offer = registry.best_offer(offers)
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
        if item.reading is None and item.dataset.reading is None:
            require_usable(item, item.dataset.report)
    method = given.method or given.implied_method or _method_of(draft.inputs)
    spec = with_defaults(job, method)
    for place, metric in enumerate([] if spec.grpo else spec.evaluation.metrics or []):
        if missing := missing_beside_replies(metric):
            cause = f"It reads {missing}, but {method.upper()} keeps only a row's prompt and its reply."
            raise FieldError(f"evaluation.metrics.{place}", f"{cause} Compare with {{{{ row.answer }}}}, the reply.")
    for item in draft.inputs:
        item.options = item.options | {"method": method}
        if spec.grpo and needs_original(spec.scoring_rewards):
            item.options |= {"keep_original": True}
        reading = find_reading(item.dataset, item.options)
        # Where every row has its answer anyway, reading them again would give the same rows.
        if spec.grpo and not needs_answer(spec.grpo.rewards) and not (reading and reading.report.usable):
            item.options = {"answers": "optional"} | item.options
            reading = find_reading(item.dataset, item.options)
        if reading:
            require_usable(item, reading.report)
            item.reading = reading
    job.method, job.stored_spec = method, spec.model_dump(mode="json")


def with_defaults(job: Job, method: Method) -> JobSpec:
    given = job.spec
    defaults = model_defaults(
        given.model, job.model.parameters, method, gpus=job.all_gpus, is_adapter=given.tuning.is_adapter
    )
    spec = given.resolved(method, defaults)
    require_supported(spec, job.all_gpus, job.gpu_type.is_cpu)
    if spec.training.pad_tokens and not spec.training.own_max_tokens:
        spec.training.max_tokens = spec.training.pad_tokens - spec.sampled_tokens
    return spec


def _method_of(inputs: list[JobInput]) -> Method:
    shared: list[Method] = list(METHODS)
    for item in inputs:
        report = item.dataset.report
        require_usable(item, report)
        suited = [item.options["method"]] if "method" in item.options else report.methods
        shared = [method for method in shared if method in suited]
    if not shared:
        raise FieldError("method", f"The datasets suit different methods. Set the method: {', '.join(METHODS)}.")
    if len(shared) > 1:
        cause = f"The data suits both {' and '.join(map(str.upper, shared))}."
        raise FieldError("method", f"{cause} Set the method to {' or '.join(shared)}.")
    return shared[0]


def require_usable(item: JobInput, report: DataReport) -> None:
    if not is_usable(report, item.skip_bad_rows):
        field = "evaluation.dataset" if item.for_evaluation else "datasets"
        raise FieldError(field, f"{item.dataset.name}: {why_unusable(report)}", code="invalid_dataset")


def why_unusable(report: DataReport) -> str:
    errors = [problem for problem in report.problems if problem.level == "error"]
    listed = " ".join(f"Line {error.line}: {error.message}" if error.line else error.message for error in errors[:3])
    purpose = f" for {report.method.upper()}" if report.method else ""
    counted = f"{report.rows - report.valid:,} of {report.rows:,} rows are unusable{purpose}. " if report.rows else ""
    can_skip = report.complete and report.valid > 0
    fix = " Mend them, or choose to go on with the good rows (skip_bad_rows)." if can_skip else ""
    return f"{counted}{listed}{fix}"
