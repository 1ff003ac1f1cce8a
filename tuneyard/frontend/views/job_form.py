"""The job form. It is never redrawn whole, so an error cannot clear what was typed."""

from typing import Any, get_args

from django.http import HttpRequest, HttpResponse, QueryDict
from django.urls import reverse
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from tuneyard.frontend.settings_form import as_text, controls, nested
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs import fleet
from tuneyard.jobs.base_models import folder_models
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.model_templates import TEMPLATES, template_defaults
from tuneyard.jobs.models import Dataset, Region
from tuneyard.jobs.previews import quick_preflight
from tuneyard.jobs.storages import OwnBucket
from tuneyard.jobs.submission import submit
from tuneyard.platform.models import Membership, Secret
from tuneyard.platform.tokens import new_token
from tuneyard.spec.base import parse
from tuneyard.spec.errors import ConflictError, FieldError, TuneyardError
from tuneyard.spec.job import Evaluation, Grpo, JobSpec, Training, TrainingMethod, Tuning, Wandb
from tuneyard.spec.worker import CPU

_GROUPS = {
    "Training": controls(Training, "training"),
    "LoRA": controls(Tuning, "tuning", without=["type"]),
    "GRPO": controls(Grpo, "grpo", without=["rewards"]),
    "Evaluation": controls(Evaluation, "evaluation", without=["dataset"]),
}
_WANDB = controls(Wandb, "tracking.wandb", without=["api_key"])
_LABELS = {control.name: control.label for group in [*_GROUPS.values(), _WANDB] for control in group}
_OFFERED_DATASETS = 100


def spec_from(posted: QueryDict) -> JobSpec:
    given = nested(
        posted, ["name", "method", "model", "resources", "tuning", "training", "evaluation", "grpo", "tracking"]
    )
    given["datasets"] = posted.getlist("datasets")
    if not given["datasets"]:
        raise FieldError("datasets", "Add a file, an example or a dataset to train on.", code="incomplete")
    given.setdefault("model", posted.get("other_model", "").strip())
    if not given["model"]:
        raise FieldError("other_model", "Type the model's Hugging Face id.", code="incomplete")
    if (modules := posted.get("tuning.target_modules", "").strip()) not in ("", "all"):
        given["tuning"]["target_modules"] = modules.replace(",", " ").split()
    wandb = given.pop("tracking", {}).get("wandb", {})
    if posted.get("use_wandb") or "api_key" in wandb:
        given["tracking"] = {"wandb": wandb}
    return parse(JobSpec, given)


def _refusal(request: HttpRequest, actor: Membership, error: TuneyardError, *, submitted: bool) -> HttpResponse:
    errors = [(name, _LABELS.get(name), text) for name, text in error.fields.items()] or [("", None, error.message)]
    is_fault = submitted or not (error.code == "incomplete" or isinstance(error, ConflictError))
    return show(request, actor, "job_form/check.html", errors=errors, is_fault=is_fault)


@member_page
def new_job(request: HttpRequest, actor: Membership) -> HttpResponse:
    if request.method == "POST":
        try:
            job = submit(actor, spec_from(request.POST), request.POST.get("idempotency_key", ""))
        except TuneyardError as error:
            return _refusal(request, actor, error, submitted=True)
        return HttpResponseClientRedirect(reverse("job", args=[job.id]))
    choices, folders = _choices(actor, request.GET), [version.name for version in folder_models()]
    template = TEMPLATES[-1] if choices["gpu_type"] == CPU else TEMPLATES[0]
    return show(
        request,
        actor,
        "job_form/page.html",
        **choices,
        templates=TEMPLATES,
        folders=folders,
        model=folders[0] if folders else template.hub_id,
        groups=_GROUPS,
        defaults=_defaults(),
        wandb_controls=_WANDB,
        has_wandb_key=actor.user.secrets.filter(kind=Secret.Kind.WANDB).exists(),
        bucket_controls=controls(OwnBucket, "s3"),
        idempotency_key=new_token("form"),
    )


@require_POST
@member_page
def preflight(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        report = quick_preflight(actor, spec_from(request.POST))
    except TuneyardError as error:
        return _refusal(request, actor, error, submitted=False)
    return show(request, actor, "job_form/check.html", preflight=report)


@require_POST
@member_page
def part(request: HttpRequest, actor: Membership, template: str) -> HttpResponse:
    return show(request, actor, template, **_choices(actor, request.POST))


def _choices(actor: Membership, chosen: QueryDict) -> dict[str, Any]:
    """What the resources and the data sections offer, given what has been chosen so far."""
    ids = list(dict.fromkeys(chosen.getlist("datasets")))
    datasets = actor.team.datasets.select_related("storage", "reading").order_by("-created_at")
    by_id = datasets.in_bulk([id for id in ids if id.isprintable()])
    picked = [by_id[id] for id in ids if id in by_id]
    storages = list(actor.team.storages.order_by("created_at"))
    regions = {region.name: region for region in Region.objects.all()}
    likely = [chosen.get("resources.region"), *(item.storage.region_id for item in picked)]
    likely += [*(storage.region_id for storage in storages), *regions]
    region = next(regions[name] for name in likely if name in regions)

    offers = sorted(fleet.availability(region.name), key=lambda offer: not offer.online)
    kept = chosen.get("resources.gpu_type") if chosen.get("shown_region") == region.name else None
    return {
        "regions": regions.values(),
        "region": region,
        "offers": offers,
        "gpu_type": kept or (fleet.best_offer(offers) or offers[0]).gpu_type,
        "gpus": chosen.get("resources.gpus", "1"),
        "storages": [storage for storage in storages if storage.region == region],
        "storage_id": chosen.get("new_storage") or chosen.get("resources.storage"),
        "picked": picked,
        "is_reading": any(item.status == Dataset.Status.VALIDATING for item in picked),
        "datasets": datasets.exclude(status=Dataset.Status.INVALID)[:_OFFERED_DATASETS],
        "evaluation_id": chosen.get("evaluation.dataset"),
        "built_in": catalog.BUILT_IN,
    }


def _defaults() -> dict[str, dict[str, dict[str, str]]]:
    """By model and method, the value that each empty control stands for. The key "" is any other model."""

    def of(model: str, method: TrainingMethod) -> dict[str, str]:
        spec = JobSpec(model="any", datasets=["any"]).resolved(method, template_defaults(model, method)).model_dump()
        names = [control.name for group in _GROUPS.values() for control in group]
        return {name: as_text((spec[name.split(".")[0]] or {}).get(name.split(".")[1])) for name in names}

    models = ["", *(template.hub_id for template in TEMPLATES)]
    return {model: {method: of(model, method) for method in get_args(TrainingMethod)} for model in models}
