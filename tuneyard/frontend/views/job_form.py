"""The job form. It is never redrawn whole, so an error cannot clear what was typed."""

from contextlib import suppress
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from tuneyard.common.errors import ConflictError, TuneyardError, UnavailableError
from tuneyard.common.schema import parse
from tuneyard.frontend import job_settings
from tuneyard.frontend.job_prefill import Prefill, advised, carried_over, extras_of, find_start, prefill
from tuneyard.frontend.job_settings import reward_list, spec_from
from tuneyard.frontend.job_snippets import snippets
from tuneyard.frontend.settings_form import as_text
from tuneyard.frontend.views.base import member_page, show
from tuneyard.frontend.views.storages import storage_dialog
from tuneyard.frontend.weights import weights_of
from tuneyard.jobs.datasets import catalog
from tuneyard.jobs.fleet import registry
from tuneyard.jobs.history import listing
from tuneyard.jobs.models import Dataset, Region
from tuneyard.jobs.submit.base_models import folder_models
from tuneyard.jobs.submit.model_templates import FOR_IMAGES, TEMPLATES, find_template
from tuneyard.jobs.submit.previews import quick_preflight
from tuneyard.jobs.submit.submission import submit
from tuneyard.jobs.submit.trackers import TRACKERS
from tuneyard.platform.auth.permissions import require_change
from tuneyard.platform.models import Membership
from tuneyard.platform.tokens import hash_token, new_token
from tuneyard.spec.job import JobSpec
from tuneyard.spec.methods import METHODS
from tuneyard.spec.rewards import default_rewards, read_rewards
from tuneyard.spec.worker import CPU

_OFFERED_DATASETS = 100
_JOBS_WITH_OFFERED_WEIGHTS = 100


def _refusal(request: HttpRequest, actor: Membership, error: TuneyardError, *, submitted: bool) -> HttpResponse:
    is_fault = submitted or not (error.code == "incomplete" or isinstance(error, ConflictError))
    skippable = _with_good_rows(actor, request.POST, error)
    return show(request, actor, "job_form/check.html", error=error, is_fault=is_fault, skippable=skippable)


def _with_good_rows(actor: Membership, posted: QueryDict, error: TuneyardError) -> Dataset | None:
    """The dataset whose bad rows the error offers to skip, if the form shows no button for that elsewhere."""
    if error.code != "invalid_dataset" or "skip_bad_rows" not in error.message:
        return None
    ids = [id for field in error.fields for id in posted.getlist(field)]
    ready = actor.team.datasets.filter(pk__in=ids, skip_bad_rows=False).select_related("reading")
    for dataset in ready:
        has_own_button = dataset.status == Dataset.Status.INVALID and "datasets" in error.fields
        if f"{dataset.name}: " in error.message and not has_own_button:
            return dataset
    return None


def _start(request: HttpRequest, actor: Membership) -> HttpResponse:
    spec, key = spec_from(request.POST), request.POST.get("idempotency_key", "")
    # With the settings, since a form that the back button restores may be changed and started as another job.
    key = key and hash_token(key + spec.model_dump_json())
    if not (key and actor.team.jobs.filter(idempotency_key=key).exists()):
        # Data that is still being read, or a Hub that is away, is for the job to wait for.
        with suppress(ConflictError, UnavailableError):
            if (report := quick_preflight(actor, spec)).errors:
                return show(request, actor, "job_form/check.html", preflight=report, is_refused=True)
    job = submit(actor, spec, key, carried_over(actor, request.POST))
    return HttpResponseClientRedirect(reverse("job", args=[job.id]))


@require_POST
@member_page
def start_advised(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    job = get_object_or_404(actor.team.jobs.select_related("model"), pk=id)
    # Whatever has changed since that job, or is refused, is for the form to explain.
    if not (clone := advised(actor, job)).warnings:
        with suppress(TuneyardError):
            return redirect("job", submit(actor, parse(JobSpec, clone.settings), extras=extras_of(job)).id)
    return redirect(f"{reverse('new-job')}?clone={job.id}&advised=1")


@member_page
def new_job(request: HttpRequest, actor: Membership) -> HttpResponse:
    require_change(actor)
    if request.method == "POST":
        try:
            return _start(request, actor)
        except TuneyardError as error:
            return _refusal(request, actor, error, submitted=True)
    return show(
        request,
        actor,
        "job_form/page.html",
        **_first_choices(actor, prefill(actor, request.GET)),
        **storage_dialog(),
        templates=TEMPLATES,
        methods=METHODS,
        idempotency_key=new_token("form"),
    )


def _first_choices(actor: Membership, filled: Prefill) -> dict[str, Any]:
    settings, folders = filled.settings, [version.name for version in folder_models()]
    choices = _choices(actor, _as_chosen(settings))
    suited = TEMPLATES[-1] if choices["gpu_type"] == CPU else TEMPLATES[0]
    model = settings["model"] or (folders[0] if folders else suited.hub_id)
    template = None if model in folders else find_template(model)
    listed = listing.matching(actor.team, listing.JobFilter())
    newest = listed.values_list("pk", flat=True)[:_JOBS_WITH_OFFERED_WEIGHTS]
    weights = weights_of(actor.team.jobs.filter(pk__in=list(newest)))
    if filled.start and filled.start.checkpoint not in weights:
        weights.append(filled.start.checkpoint)
    rewards = read_rewards(settings.get("grpo", {}).get("rewards", [])) or default_rewards()
    metrics = settings.get("evaluation", {}).get("metrics")
    groups = job_settings.groups(settings)
    return choices | {
        "prefill": filled,
        "folders": folders,
        "model": template.hub_id if template else model,
        "model_for_images": "" if settings["model"] else FOR_IMAGES.get(model, ""),
        "other_model": "" if template or model in folders else model,
        "method": settings["method"] if settings.get("method") in METHODS else "",
        "tuning_type": settings.get("tuning", {}).get("type", "lora"),
        "weights": weights,
        "rewards": reward_list("grpo.rewards", rewards),
        "environment": job_settings.environment_group("grpo.environment", settings.get("grpo", {}).get("environment")),
        "metrics": reward_list("evaluation.metrics", read_rewards(metrics or [])),
        "has_no_metrics": metrics == [],
        "groups": groups,
        "has_hyperparameters": metrics is not None or any(group.is_filled for group in groups),
        "trackers": _trackers(actor, settings.get("tracking", {})),
    }


def _as_chosen(settings: dict[str, Any]) -> QueryDict:
    """The resources and the data, as the form would post them."""
    chosen, resources = QueryDict(mutable=True), settings.get("resources", {})
    chosen.update({f"resources.{name}": as_text(value) for name, value in resources.items()})
    chosen["evaluation.dataset"] = settings.get("evaluation", {}).get("dataset", "")
    chosen.setlist("datasets", settings["datasets"])
    return chosen


def _trackers(actor: Membership, tracking: dict[str, Any]) -> list[dict[str, Any]]:
    saved_secrets = set(actor.user.secrets.values_list("kind", flat=True))
    return [
        {
            "name": name,
            "label": tracker.label,
            "is_on": name in tracking,
            "has_key": tracker.secret in saved_secrets,
            "controls": job_settings.tracker_controls(name, tracking.get(name)),
        }
        for name, tracker in TRACKERS.items()
    ]


@member_page
def defaults(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        start = find_start(actor, request.GET.get("start_from", ""))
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
def code(request: HttpRequest, actor: Membership) -> HttpResponse:
    try:
        spec = spec_from(request.POST)
    except TuneyardError as error:
        return show(request, actor, "parts/error.html", error=error)
    written = snippets(spec, request.build_absolute_uri("/").rstrip("/"))
    is_tracked = bool(spec.tracking.model_fields_set)
    return show(request, actor, "job_form/code.html", snippets=written, is_tracked=is_tracked)


@require_POST
@member_page
def part(request: HttpRequest, actor: Membership, template: str) -> HttpResponse:
    return show(request, actor, template, **_choices(actor, request.POST))


def _choices(actor: Membership, chosen: QueryDict) -> dict[str, Any]:
    """What the resources and the data sections offer, given what has been chosen so far."""
    ids = list(dict.fromkeys(chosen.getlist("datasets")))
    datasets = (
        actor.team.datasets.filter(purpose=Dataset.Purpose.ROWS)
        .select_related("storage", "reading")
        .order_by("-created_at")
    )
    evaluation_id = chosen.get("evaluation.dataset", "")
    by_id = datasets.in_bulk([id for id in (*ids, evaluation_id) if id and id.isprintable()])
    offered = list(datasets.exclude(status=Dataset.Status.INVALID)[:_OFFERED_DATASETS])
    if evaluation_id in by_id and by_id[evaluation_id] not in offered:
        offered.append(by_id[evaluation_id])
    picked = [by_id[id] for id in ids if id in by_id]
    storages = list(actor.team.storages.order_by("created_at"))
    regions = {region.name: region for region in Region.objects.all()}
    likely = [chosen.get("resources.region"), *(item.storage.region_id for item in picked)]
    likely += [*(storage.region_id for storage in storages), *regions]
    region = next(regions[name] for name in likely if name in regions)

    offers = sorted(registry.availability(region.name), key=lambda offer: not offer.online)
    return {
        "regions": regions.values(),
        "region": region,
        "offers": offers,
        "gpu_type": chosen.get("resources.gpu_type") or (registry.best_offer(offers) or offers[0]).gpu_type,
        "gpus": chosen.get("resources.gpus", "1"),
        "sharing_controls": job_settings.sharing_controls(
            chosen, has_networks=any(offer.most_machines > 1 for offer in offers)
        ),
        "storages": [storage for storage in storages if storage.region == region],
        "storage_id": chosen.get("new_storage") or chosen.get("resources.storage"),
        "picked": picked,
        "is_reading": any(item.status == Dataset.Status.VALIDATING for item in picked),
        "datasets": offered,
        "evaluation_id": evaluation_id,
        "built_in": catalog.BUILT_IN,
    }
