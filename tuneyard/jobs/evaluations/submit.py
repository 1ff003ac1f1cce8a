"""`submit_evaluation`: pin the models, and refuse what can be refused without reading the rows."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import transaction
from django.db.models import QuerySet

from tuneyard.common.errors import FieldError, UserError
from tuneyard.data.chat.grammar import require_enforceable
from tuneyard.jobs.chat.names import trained_id
from tuneyard.jobs.generations import create
from tuneyard.jobs.models import Answerer, Dataset, Generation, Judge, ModelVersion
from tuneyard.jobs.storage.sources import Source, find_source, require_model
from tuneyard.jobs.submit import drafts, environments, idempotency, judges
from tuneyard.jobs.submit.base_models import resolve_model
from tuneyard.jobs.submit.model_templates import find_template
from tuneyard.jobs.submit.reward_trials import require_runnable
from tuneyard.platform import audit
from tuneyard.platform.models import Membership, Team
from tuneyard.spec.evaluation import EvaluationSpec
from tuneyard.spec.job import Resources
from tuneyard.spec.vllm import NO_SCHEMAS
from tuneyard.spec.worker import CPU


def evaluations_of(team: Team) -> QuerySet[Generation]:
    return team.generations.filter(purpose=Generation.Purpose.EVALUATION)


def submit_evaluation(actor: Membership, spec: EvaluationSpec, idempotency_key: str = "") -> Generation:
    def start(request_sha256: str) -> Generation:
        work, answerers, judging = _draft(actor, spec)
        work.idempotency_key, work.request_sha256 = idempotency_key, request_sha256
        with transaction.atomic():
            create.save(work, answerers)
            judges.save(judging, generation=work)
        audit.record(actor, "evaluation.submit", work)
        return work

    return idempotency.once(actor.team.generations.all(), idempotency_key, spec, start)


def _draft(actor: Membership, spec: EvaluationSpec) -> tuple[Generation, list[Answerer], list[Judge]]:
    data = drafts.find_data(actor, spec.dataset, "dataset")
    answerers = _answerers(actor, spec)
    homes = [data.storage] if isinstance(data, Dataset) else [item.job.storage for item in answerers if item.job]
    storage = drafts.choose_storage(actor, Resources(), next(iter(homes), None))
    dataset = drafts.data_input(actor, storage, data, "dataset").dataset
    gpu_type, _ = drafts.choose_gpus(Resources(gpu_type=spec.resources.gpu_type), storage.region_id)
    judging = judges.draft(actor, {"metrics": spec.metrics or []}, judges.Place(storage.region_id, gpu_type))
    judges_gib = judges.gib_on_a_device(judging, cpu=gpu_type == CPU)
    for item in answerers:
        _require_runnable_there(item, dataset, gpu_type, judges_gib)
    require_runnable(spec.metrics or [], "metrics")
    environments.require_playable(spec.environment, spec.metrics or [], "environment")
    if spec.json_schema:
        require_enforceable(json.loads(spec.json_schema), "json_schema")
        if spec.engine == "vllm":
            raise FieldError("engine", f"engine asks for vLLM, but {NO_SCHEMAS}. Leave engine out.")

    names = answerers[0].name if len(answerers) == 1 else f"{len(answerers)} models"
    name = spec.name or f"{names[:100]} on {dataset.name}"[:200]
    resources = spec.resources.model_copy(update={"gpu_type": gpu_type})
    resolved = spec.model_copy(update={"name": name, "dataset": dataset.id, "resources": resources})
    work = Generation(team=actor.team, created_by=actor.user, name=name, stored_spec=resolved.model_dump(mode="json"))
    work.priority = Generation.Priority[spec.resources.priority.upper()]
    create.place(work, dataset, answerers[0], storage, gpu_type)
    return work, answerers, judging


def _answerers(actor: Membership, spec: EvaluationSpec) -> list[Answerer]:
    sources = {
        place: find_source(actor.team, id, f"models.{place}")
        for place, asked in enumerate(spec.models)
        if (id := trained_id(asked.model)) is not None
    }
    answerers: list[Answerer] = []
    stages: dict[tuple[int, str | None], int] = {}
    for place, asked in enumerate(spec.models):
        item = Answerer(place=place, given=asked.model, system_prompt=asked.system_prompt or spec.system_prompt or "")
        with _as_fault_of(f"models.{place}"):
            if source := sources.get(place):
                require_model(source, actor.user, "model")
                create.take_weights(item, source)
            else:
                item.model = _base_model(actor, asked.model, list(sources.values()))
                item.name = item.model.name.rpartition("/")[2]
                tuned = (one.job.spec for one in sources.values() if one.job.model_id == item.model_id)
                item.template_options = next((one.training.template_options for one in tuned), None)
        item.name += " with a prompt" * bool(asked.system_prompt)
        item.template_options = (item.template_options or {}) | (spec.template_options or {}) or None
        item.stage = stages.setdefault((item.model_id, item.base_weights_id), len(stages))
        if any(_identity(item) == _identity(other) for other in answerers):
            raise FieldError(f"models.{place}", f"The models have {item.name} twice. Give it once.")
        answerers.append(item)
    _tell_apart(answerers, lambda item: item.job_id and item.job_id[-4:])
    _tell_apart(answerers, lambda item: f"model {item.place + 1}")
    return answerers


def _tell_apart(answerers: list[Answerer], mark_of: Callable[[Answerer], str | None]) -> None:
    counts = Counter(item.name for item in answerers)
    for item in answerers:
        if counts[item.name] > 1 and (mark := mark_of(item)):
            item.name += f" ({mark})"


def _base_model(actor: Membership, name: str, sources: list[Source]) -> ModelVersion:
    """Beside a model that was tuned from it, the revision that that was tuned from."""
    template = find_template(name)
    for source in sources:
        if source.job.model.name in (name, template and template.hub_id):
            return source.job.model
    return resolve_model(name, actor.user)


def _identity(item: Answerer) -> tuple[object, ...]:
    return item.stage, item.adapter_id, item.system_prompt, item.template_options


@contextmanager
def _as_fault_of(field: str) -> Iterator[None]:
    """What finds a job's model blames the field `model`, which an evaluation does not have."""
    try:
        yield
    except UserError as error:
        raise FieldError(field, (error.fields or {}).get("model", error.message), code=error.code) from None


def _require_runnable_there(item: Answerer, dataset: Dataset, gpu_type: str, judges_gib: float) -> None:
    region, field = dataset.storage.region_id, f"models.{item.place}"
    if item.job and item.job.region_id != region:
        cause = f"The weights of {item.name} are stored in {item.job.region_id}, and {dataset.name} in {region}."
        raise FieldError(field, f"{cause} Copy the dataset to the weights' region, on its page, and name the copy.")
    create.require_room(
        item, region, gpu_type, field, "Set resources.gpu_type to a larger one, or leave the model out.", judges_gib
    )
