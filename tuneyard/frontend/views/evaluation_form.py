"""The form for a new evaluation, which may start from a job or from an earlier evaluation."""

from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django_htmx.http import HttpResponseClientRedirect

from tuneyard.common.errors import TuneyardError
from tuneyard.common.schema import parse
from tuneyard.frontend.job_settings import VERBATIM, environment_group, reward_list
from tuneyard.frontend.model_choices import model_choices, take_typed_model
from tuneyard.frontend.settings_form import controls, nested
from tuneyard.frontend.views.base import member_page, show
from tuneyard.jobs.evaluations.submit import evaluations_of, submit_evaluation
from tuneyard.jobs.models import Dataset, Job
from tuneyard.platform.auth.permissions import require_change
from tuneyard.platform.models import Membership
from tuneyard.platform.tokens import new_token
from tuneyard.spec.evaluation import EvaluationResources, EvaluationSpec
from tuneyard.spec.events import Evaluated
from tuneyard.spec.rewards import read_rewards

_OFFERED_DATASETS = 100


@member_page
def new_evaluation(request: HttpRequest, actor: Membership) -> HttpResponse:
    require_change(actor)
    if request.method == "POST":
        try:
            work = submit_evaluation(actor, _spec_from(request.POST), request.POST.get("idempotency_key", ""))
        except TuneyardError as error:
            return show(request, actor, "parts/errors.html", error=error)
        return HttpResponseClientRedirect(reverse("evaluation", args=[work.id]))

    settings = _first_settings(actor, request.GET)
    models = settings.get("models") or [{}]
    return show(
        request,
        actor,
        "evaluations/form.html",
        models=models,
        choices=model_choices(actor, [item["model"] for item in models if item]),
        datasets=_datasets(actor, settings.get("dataset")),
        chosen_dataset=settings.get("dataset"),
        metrics=reward_list("metrics", read_rewards(settings.get("metrics") or [])),
        environment=environment_group("environment", settings.get("environment")),
        has_no_metrics=settings.get("metrics") == [],
        controls=[
            *controls(
                EvaluationSpec, without=["models", "dataset", "metrics", "environment", "resources"], values=settings
            ),
            *controls(EvaluationResources, "resources", values=settings.get("resources")),
        ],
        idempotency_key=new_token("form"),
    )


def _spec_from(posted: QueryDict) -> EvaluationSpec:
    given = nested(posted, EvaluationSpec.model_fields, verbatim=VERBATIM)
    for place, item in enumerate(models if isinstance(models := given.get("models"), list) else []):
        if isinstance(item, dict):
            take_typed_model(item, f"models.{place}")
    return parse(EvaluationSpec, given | ({"metrics": []} if posted.get("no_metrics") else {}))


def _first_settings(actor: Membership, asked: QueryDict) -> dict[str, Any]:
    if earlier := asked.get("clone", "").replace("\0", ""):
        spec = get_object_or_404(evaluations_of(actor.team), pk=earlier).spec
        return spec.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    if job_id := asked.get("job", "").replace("\0", ""):
        return _like_the_verdict(get_object_or_404(actor.team.jobs, pk=job_id))
    return {"dataset": asked.get("dataset")}


def _like_the_verdict(job: Job) -> dict[str, Any]:
    """The job's result beside what it started from, with the job's metrics and template options."""
    spec = job.spec
    base: dict[str, Any] = {"model": job.start.id if job.start else job.model.name}
    task = job.evaluation and Evaluated.model_validate(job.evaluation).task
    if task and task.baseline_prompt and not job.start:
        # The verdict added its instruction to the rows' own system message.
        prompt = "{{ row.system }}\n\n" + task.baseline_prompt
        base |= {"system_prompt": prompt, "had_examples": task.baseline_examples}
    metrics = spec.evaluation.metrics or (spec.grpo and spec.grpo.rewards) or []
    return {
        "models": [base, {"model": job.id}],
        "dataset": spec.evaluation.dataset,
        "metrics": [reward.model_dump(mode="json") for reward in metrics] or None,
        "environment": spec.environment and spec.environment.model_dump(exclude_defaults=True),
        "template_options": spec.training.template_options or None,
        "max_tokens": spec.grpo and spec.grpo.max_completion_tokens,
    }


def _datasets(actor: Membership, chosen: Any) -> list[Dataset]:
    stored = (
        actor.team.datasets.filter(purpose=Dataset.Purpose.ROWS)
        .select_related("reading", "storage")
        .order_by("-created_at")
    )
    named = stored.filter(pk=chosen.replace("\0", "")) if isinstance(chosen, str) else []
    return list(dict.fromkeys([*stored[:_OFFERED_DATASETS], *named]))
