"""The job form. It is never redrawn whole, so an error cannot clear what was typed."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, JsonResponse, QueryDict
from django.urls import reverse
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from tuneyard.frontend import job_settings
from tuneyard.frontend.job_settings import reward_card, spec_from
from tuneyard.frontend.settings_form import controls
from tuneyard.frontend.views.base import member_page, require_change, show
from tuneyard.frontend.weights import weights_of
from tuneyard.jobs import fleet
from tuneyard.jobs.base_models import folder_models
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.model_templates import TEMPLATES, find_template
from tuneyard.jobs.models import Dataset, Region
from tuneyard.jobs.previews import quick_preflight
from tuneyard.jobs.sources import Source, find_source
from tuneyard.jobs.storages import OwnBucket
from tuneyard.jobs.submission import submit
from tuneyard.jobs.trackers import TRACKERS
from tuneyard.platform.models import Membership
from tuneyard.platform.tokens import new_token
from tuneyard.spec.errors import ConflictError, TuneyardError
from tuneyard.spec.rewards import REWARD_TYPES, default_rewards
from tuneyard.spec.worker import CPU

_OFFERED_DATASETS = 100
_INHERITED = ("gpu_type", "gpus", "region", "storage")
_EXAMPLES = {"sft": "support-tickets.jsonl", "grpo": "arithmetic.jsonl", "dpo": "support-preferences.jsonl"}


def _refusal(request: HttpRequest, actor: Membership, error: TuneyardError, *, submitted: bool) -> HttpResponse:
    is_fault = submitted or not (error.code == "incomplete" or isinstance(error, ConflictError))
    return show(request, actor, "job_form/check.html", error=error, is_fault=is_fault)


def _start(actor: Membership, chosen: QueryDict) -> Source | None:
    id = chosen.get("start_from", "")
    return find_source(actor.team, id, "start_from") if id and id.isprintable() else None


@member_page
def new_job(request: HttpRequest, actor: Membership) -> HttpResponse:
    require_change(actor)
    if request.method == "POST":
        try:
            job = submit(actor, spec_from(request.POST), request.POST.get("idempotency_key", ""))
        except TuneyardError as error:
            return _refusal(request, actor, error, submitted=True)
        return HttpResponseClientRedirect(reverse("job", args=[job.id]))
    try:
        start = _start(actor, request.GET)
    except TuneyardError as error:
        start = None
        messages.error(request, error.message)
    saved_secrets = set(actor.user.secrets.values_list("kind", flat=True))
    return show(
        request,
        actor,
        "job_form/page.html",
        **_first_choices(actor, request.GET, start),
        templates=TEMPLATES,
        examples=_EXAMPLES,
        groups=job_settings.GROUPS,
        new_reward_cards=[reward_card("new", kind) for kind in REWARD_TYPES],
        trackers=[
            {
                "name": name,
                "label": tracker.label,
                "has_key": tracker.secret in saved_secrets,
                "controls": job_settings.TRACKER_CONTROLS[name],
            }
            for name, tracker in TRACKERS.items()
        ],
        bucket_controls=controls(OwnBucket, "s3"),
        idempotency_key=new_token("form"),
    )


def _first_choices(actor: Membership, asked: QueryDict, start: Source | None) -> dict[str, Any]:
    """With `start`, those of its job. Its hyperparameters are left out, as they would not suit another method."""
    folders, weights = [version.name for version in folder_models()], weights_of(actor.team.jobs.all())
    if start is None:
        choices = _choices(actor, asked)
        template = TEMPLATES[-1] if choices["gpu_type"] == CPU else TEMPLATES[0]
        model, method, tuning_type, rewards = folders[0] if folders else template.hub_id, "sft", "lora", None
    else:
        job, spec, asked = start.job, start.job.spec, asked.copy()
        asked.setlist("datasets", [str(id) for id in spec.datasets])
        asked.update({f"resources.{name}": str(value) for name, value in spec.resources if name in _INHERITED})
        asked.update({"shown_region": job.region_id, "evaluation.dataset": str(spec.evaluation.dataset or "")})
        choices = _choices(actor, asked)
        model, method, tuning_type, rewards = spec.model, job.method, spec.tuning.type, spec.grpo and spec.grpo.rewards
        weights = weights if start.checkpoint in weights else [*weights, start.checkpoint]
    return choices | {
        "folders": folders,
        "model": model,
        "other_model": "" if model in folders or find_template(model) else model,
        "method": method,
        "tuning_type": tuning_type,
        "start": start,
        "weights": weights,
        "reward_cards": [reward_card(place, reward) for place, reward in enumerate(rewards or default_rewards())],
    }


@member_page
def defaults(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        start = _start(actor, request.GET)
        return JsonResponse(job_settings.defaults_for(request.GET, start.job.spec if start else None))
    except TuneyardError:
        return JsonResponse({})  # The preflight names what is wrong.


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
        "sharing_controls": job_settings.sharing_controls(chosen),
        "storages": [storage for storage in storages if storage.region == region],
        "storage_id": chosen.get("new_storage") or chosen.get("resources.storage"),
        "picked": picked,
        "is_reading": any(item.status == Dataset.Status.VALIDATING for item in picked),
        "datasets": datasets.exclude(status=Dataset.Status.INVALID)[:_OFFERED_DATASETS],
        "evaluation_id": chosen.get("evaluation.dataset"),
        "built_in": catalog.BUILT_IN,
    }
