"""The form that has a teacher answer a dataset's prompts, and its cost."""

from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django.views.decorators.http import require_POST
from django_htmx.http import HttpResponseClientRedirect

from tuneyard.common.errors import FieldError, TuneyardError
from tuneyard.common.schema import parse
from tuneyard.frontend.job_settings import VERBATIM, reward_list
from tuneyard.frontend.model_choices import model_choices, take_typed_model
from tuneyard.frontend.settings_form import controls, nested
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs.distillation.cost import estimate
from tuneyard.jobs.distillation.submit import submit_distillation
from tuneyard.jobs.endpoints.report import endpoints_of
from tuneyard.jobs.models import Dataset
from tuneyard.platform.auth.permissions import require_change
from tuneyard.platform.models import Membership
from tuneyard.platform.tokens import new_token
from tuneyard.spec.distillation import OF_A_SERVER, DistillationSpec

_PRICES = ("input_price", "output_price")
_OF_REWARDS = ("min_score", "samples")
_UNFOLDED = ("dataset", "model", "url", "api_key", "rewards", *_PRICES, *_OF_REWARDS)
_WHEN = {"gpu_type": "where=here"} | dict.fromkeys(OF_A_SERVER, "where=server")


def _source(actor: Membership, id: str) -> Dataset:
    return get_object_or_404(actor.team.datasets, pk=id, purpose=Dataset.Purpose.ROWS)


@member_page
def ask_teacher(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    require_change(actor)
    source = _source(actor, id)
    if request.method == "POST":
        try:
            made = submit_distillation(actor, _spec_from(source, request.POST), request.POST.get("idempotency_key", ""))
        except TuneyardError as error:
            return show(request, actor, "parts/errors.html", error=error)
        return HttpResponseClientRedirect(reverse("dataset", args=[made.id]))

    endpoints = endpoints_of(actor.team).order_by("name").values_list("name", flat=True)
    key, url = controls(DistillationSpec, only=["api_key", "url"])
    return show(
        request,
        actor,
        "datasets/teacher_form.html",
        dataset=source,
        choices={"Endpoints": {name: name for name in endpoints}} | model_choices(actor, []),
        url=url,
        key=key,
        prices=controls(DistillationSpec, only=_PRICES),
        rewards=reward_list("rewards", [], with_episodes=False),
        reward_controls=controls(DistillationSpec, only=_OF_REWARDS),
        controls=sorted(controls(DistillationSpec, without=_UNFOLDED, when=_WHEN), key=lambda one: not one.is_long),
        idempotency_key=new_token("form"),
    )


@require_POST
@member_page
def cost(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    try:
        found = estimate(actor, _spec_from(_source(actor, id), request.POST))
    except TuneyardError as error:
        return show(request, actor, "datasets/cost.html", error=error)
    return show(request, actor, "datasets/cost.html", cost=found)


def _spec_from(source: Dataset, posted: QueryDict) -> DistillationSpec:
    given: dict[str, Any] = nested(posted, [*DistillationSpec.model_fields, "here"], verbatim=VERBATIM)
    here = given.pop("here", None)
    if posted.get("where") == "server":
        # Without it, the model's name would be taken for one here.
        if "url" not in given:
            raise FieldError("url", "Give the server's URL.")
        if "model" not in given:
            raise FieldError("model", "Give the model's name on that server.")
    elif isinstance(here, dict) and "model" in here:
        take_typed_model(here, "here")
        given["model"] = here["model"]
    else:
        raise FieldError("model", "Choose a teacher.")
    return parse(DistillationSpec, given | {"dataset": source.id})
