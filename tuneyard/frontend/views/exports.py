"""Exports on the job page: the form, each one's progress, and its files."""

from typing import Any

from django.db.models import Prefetch, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404, redirect
from django_htmx.http import trigger_client_event

from tuneyard.common.errors import TuneyardError
from tuneyard.common.schema import parse
from tuneyard.frontend.settings_form import controls, nested
from tuneyard.frontend.views.base import member_page, show
from tuneyard.frontend.weights import weights_of
from tuneyard.jobs.exports.submit import submit_export
from tuneyard.jobs.models import Checkpoint, Event, Export, Job
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.storage.sources import partners_of
from tuneyard.platform.auth.permissions import require_change
from tuneyard.platform.models import Membership, Secret
from tuneyard.platform.tokens import new_token
from tuneyard.spec.export import ExportSpec, HubTarget
from tuneyard.spec.gguf import QuantizedScore
from tuneyard.spec.load_commands import ROUNDING_LOSES
from tuneyard.spec.verdict_text import quantizing_summary

_MAX_LISTED = 20


def _rows(exports: QuerySet[Export]) -> list[dict[str, Any]]:
    results = Prefetch("checkpoints", Checkpoint.objects.filter(kind="result").order_by("-created_at"))
    rounding = Event.objects.filter(type="log", data__level="warning", data__message__startswith=ROUNDING_LOSES)
    warnings = Prefetch("events", rounding.order_by("-number")[:1], to_attr="warnings")
    listed = exports.select_related("created_by").prefetch_related("sources", results, warnings).order_by("-created_at")
    return [_row(export) for export in listed[:_MAX_LISTED]]


def _row(export: Export) -> dict[str, Any]:
    return {
        "export": export,
        "result": export.checkpoints.first() if export.status == Export.Status.SUCCEEDED else None,
        "score": export.score and quantizing_summary(QuantizedScore(**export.score), export.spec.quantization),
    }


def exports_of(job: Job) -> list[dict[str, Any]]:
    return _rows(Export.objects.filter(pk__in=job.export_sources.values("export")))


def _spec_from(posted: QueryDict) -> ExportSpec:
    given = nested(posted, ExportSpec.model_fields)
    if "push" in posted:
        given.setdefault("hub", {})
    return parse(ExportSpec, given)


@member_page
def new_export(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    job = get_object_or_404(actor.team.jobs, pk=id)
    require_change(actor)
    if request.method == "POST":
        try:
            submit_export(actor, _spec_from(request.POST), request.POST.get("idempotency_key", ""))
        except TuneyardError as error:
            return show(request, actor, "parts/errors.html", error=error)
        return trigger_client_event(HttpResponse(status=204), "exported")
    own = weights_of(actor.team.jobs.filter(pk=job.pk))
    return show(
        request,
        actor,
        "exports/form.html",
        job=job,
        is_adapter=job.spec.tuning.is_adapter,
        # Their learning rates are so low that bf16 seldom holds a merged change.
        adapter_first=job.spec.method_info.metric != "loss" and job.spec.tuning.is_adapter and not job.base_weights_id,
        chosen=request.GET.get("source"),
        own_weights=own,
        other_weights=weights_of(partners_of(job)) + own,
        merged_controls=controls(ExportSpec, only=["precision", "shard_gib"]),
        gguf_controls=controls(ExportSpec, only=["quantization"]),
        hub_controls=controls(HubTarget, "hub"),
        has_hub_token=actor.user.secrets.filter(kind=Secret.Kind.HUB).exists(),
        idempotency_key=new_token("form"),
    )


@member_page
def row(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    if not (rows := _rows(actor.team.exports.filter(pk=id))):
        raise Http404
    return show(request, actor, "exports/row.html", **rows[0])


@member_page
def file(request: HttpRequest, actor: Membership, id: str, name: str) -> HttpResponse:
    """Signed on the click, since a page may stay open for longer than a signature lasts."""
    result = checkpoints.result_of(get_object_or_404(actor.team.exports, pk=id))
    for stored, url in checkpoints.signed_files(result) if result else ():
        if stored.name == name:
            return redirect(url)
    raise Http404
