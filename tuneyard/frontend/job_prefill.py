"""What the job form starts with: little, a start from earlier weights, or a clone of a job."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from django.http import QueryDict

from tuneyard.common.errors import FieldError, TuneyardError, UserError
from tuneyard.frontend.job_kinds import presentation
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.models import Dataset, Job, JobInput
from tuneyard.jobs.storage.sources import Source, find_source
from tuneyard.jobs.submit import auto_settings
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import model_defaults
from tuneyard.jobs.submit.previews import quick_preflight
from tuneyard.jobs.submit.submission import Extras
from tuneyard.jobs.submit.trackers import TRACKERS
from tuneyard.platform.models import Membership
from tuneyard.spec.events import Evaluated
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import METHOD_SECTIONS

_PLACE = {"gpu_type", "gpus", "region", "storage"}
_CLONE_SUFFIX = " (clone)"


@dataclass
class Prefill:
    settings: dict[str, Any]
    """A part of a JobSpec."""
    start: Source | None = None
    original: Job | None = None
    warnings: list[str] = field(default_factory=list)


def find_start(actor: Membership, id: str) -> Source | None:
    return find_source(actor.team, id, "start_from") if id and id.isprintable() else None


def prefill(actor: Membership, asked: QueryDict) -> Prefill:
    plain = Prefill({"model": asked.get("model", ""), "datasets": asked.getlist("datasets")})
    try:
        if id := asked.get("clone"):
            return (advised if asked.get("advised") else _clone)(actor, _find_original(actor, id))
        if start := find_start(actor, asked.get("start_from", "")):
            return _continuation(start)
    except UserError as error:
        plain.warnings.append(error.message)
    return plain


def carried_over(actor: Membership, posted: QueryDict) -> Extras:
    """What the cloned job was given beside its spec, for which the form has no controls."""
    id = posted.get("clone", "")
    if (job := actor.team.jobs.filter(pk=id).first() if id and id.isprintable() else None) is None:
        return Extras()
    extras = extras_of(job)
    if auto_settings.EVALUATION_STEPS in job.auto_settings and not posted.get(auto_settings.EVALUATION_STEPS):
        extras.auto_settings.append(auto_settings.EVALUATION_STEPS)
    return extras


def extras_of(job: Job) -> Extras:
    return Extras(metadata=dict(job.metadata.values_list("key", "value")))


def _find_original(actor: Membership, id: str) -> Job:
    if job := id.isprintable() and actor.team.jobs.select_related("model").filter(pk=id).first():
        return job
    raise FieldError("clone", "Your team has no such job to clone. It may have been deleted.")


def _continuation(start: Source) -> Prefill:
    """The job's hyperparameters are left out, as they would not suit another method."""
    shared = {
        "model": True,
        "method": True,
        "tuning": {"type"},
        "resources": _PLACE,
        "grpo": {"rewards", "environment"},
    }
    settings = start.job.spec.model_dump(include=shared, exclude_none=True)  # type: ignore[arg-type]
    return _with_data(Prefill(settings, start), start.job)


def _clone(actor: Membership, job: Job) -> Prefill:
    spec = job.spec
    clone = _with_data(Prefill(_without_defaults(job), original=job), job)
    clone.settings["name"] = job.name.removesuffix(_CLONE_SUFFIX)[: 200 - len(_CLONE_SUFFIX)] + _CLONE_SUFFIX
    if spec.resources.strategy and _has_default_strategy(actor, spec):
        del clone.settings["resources"]["strategy"]
    if spec.training.optimizer and _has_default_optimizer(actor, spec):
        del clone.settings["training"]["optimizer"]
    try:
        clone.start = find_start(actor, spec.start_from or "")
    except UserError:
        clone.warnings.append("The weights that it started from are gone. This job starts from the model's own.")
    clone.warnings += _caveats(actor, job)
    return clone


def advised(actor: Membership, job: Job) -> Prefill:
    """A clone with the changes that its verdict advises."""
    clone = _clone(actor, job)
    advice = job.evaluation and Evaluated.model_validate(job.evaluation).advice
    for section, changes in advice.settings.items() if advice else ():
        clone.settings[section] = clone.settings.get(section, {}) | changes
    return clone


def _without_defaults(job: Job) -> dict[str, Any]:
    """A stored spec has every default filled in. Left empty, those go on following the model and the method."""
    spec = job.spec
    settings = spec.model_dump(exclude_unset=True, exclude_none=True)
    if not presentation(job).is_planned or not (method := spec.method or spec.implied_method):
        return settings
    bare = JobSpec.model_validate(spec.model_dump(include={"model": True, "datasets": True, "tuning": {"type"}}))
    template = model_defaults(
        spec.model, job.model.parameters, method, gpus=job.all_gpus, is_adapter=spec.tuning.is_adapter
    )
    defaults = bare.resolved(method, template).model_dump()
    # These follow another setting, and not only the model and the method.
    defaults["tuning"] |= {"type": None, "alpha": 2 * spec.tuning.rank}
    defaults["resources"] |= dict.fromkeys(_PLACE)
    # These follow the data, so any value is the user's own unless it was chosen for them.
    if not spec.training.max_steps:
        chosen = [*job.auto_settings, *(job.preflight or {}).get("chosen", ())]
        for path in (auto_settings.EPOCHS, auto_settings.BATCH_SIZE):
            name = path.partition(".")[2]
            defaults["training"][name] = getattr(spec.training, name) if path in chosen else None
    for section in {"resources", "tuning", "training", "evaluation", *METHOD_SECTIONS} & set(settings):
        settings[section] = {
            name: value for name, value in settings[section].items() if value != defaults[section][name]
        }
    return settings | {"method": method}


def _has_default_strategy(actor: Membership, spec: JobSpec) -> bool:
    """A stored spec does not say who chose its strategy, so the preflight is asked what it would choose."""
    # The quickest, which it takes wherever that fits.
    if spec.resources.strategy == "ddp":
        return True
    left_open = spec.model_copy(update={"resources": spec.resources.model_copy(update={"strategy": None})})
    try:
        return quick_preflight(actor, left_open).strategy == spec.resources.strategy
    except TuneyardError:
        return False


def _has_default_optimizer(actor: Membership, spec: JobSpec) -> bool:
    """The same for the optimizer.

    An 8-bit one that was chosen to save memory should not follow a clone to a larger GPU.
    """
    left_open = spec.model_copy(update={"training": spec.training.model_copy(update={"optimizer": None})})
    try:
        return spec.training.optimizer == "adamw_8bit" == quick_preflight(actor, left_open).optimizer
    except TuneyardError:
        return False


def _with_data(prefill: Prefill, job: Job) -> Prefill:
    """The job's datasets, as far as they are still there."""
    prefill.settings["datasets"] = []
    (evaluation := prefill.settings.setdefault("evaluation", {})).pop("dataset", None)
    for item in job.inputs.select_related("dataset"):
        dataset = item.dataset
        if dataset.status == Dataset.Status.DELETED:
            which = "evaluation data" if item.for_evaluation else "dataset"
            prefill.warnings.append(
                f"Its {which} {dataset.name} has been deleted. Upload it again, or choose other data."
            )
            continue
        if _is_read_otherwise(item):
            prefill.warnings.append(f"{dataset.name} is now read with other options. Check them on its page.")
        if item.for_evaluation:
            evaluation["dataset"] = dataset.id
        else:
            prefill.settings["datasets"].append(dataset.id)
    return prefill


def _is_read_otherwise(item: JobInput) -> bool:
    # Each job sets these for itself.
    own = dict.fromkeys(["method", "answers", "keep_original"])
    return bool(item.options | own != item.dataset.options | own)


def _caveats(actor: Membership, job: Job) -> Iterator[str]:
    if warning := presentation(job).clone_warning:
        yield warning
    if not any(
        offer.largest_machine for offer in registry.availability(job.region_id) if offer.gpu_type == job.gpu_type_id
    ):
        yield f"No worker in {job.region_id} has {job.gpu_type_id} any more. Choose another type, or the job will wait."
    if job.model.source == "folder" and job.model not in (folders := folder_models()):
        is_there = any(version.name == job.model.name for version in folders)
        yield f"The model folder {job.model.name} " + (
            "has changed since." if is_there else "is on no worker any more."
        )
    for name, tracker in TRACKERS.items():
        if getattr(job.spec.tracking, name) and not actor.user.secrets.filter(kind=tracker.secret).exists():
            yield f"A {tracker.label} key is not copied. Give yours under Tracking, or save it on your account page."
