"""The list of sweeps, a sweep's page, and starting one from a job's page."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from tuneyard.common.errors import TuneyardError
from tuneyard.frontend.views.base import member_page, page_of, show
from tuneyard.jobs.models import Job
from tuneyard.jobs.sweeps import report
from tuneyard.jobs.sweeps.space import SEARCHABLE
from tuneyard.jobs.sweeps.submit import submit_sweep
from tuneyard.platform.models import Membership
from tuneyard.spec.events import Evaluated
from tuneyard.spec.sweep import SweepSpec, SweepTrial, value_text

_COLOURS = 8


@member_page
def sweep_list(request: HttpRequest, actor: Membership) -> HttpResponse:
    page = page_of(request, report.sweeps_of(actor.team).order_by("-created_at"))
    return show(request, actor, "sweeps/list.html", page=page, rows=[(item, report.summary(item)) for item in page])


@member_page
def sweep_page(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    row = get_object_or_404(report.sweeps_of(actor.team), pk=id)
    [sweep] = report.describe([row])
    verdict = Job.objects.filter(pk=sweep.best_job or "").values_list("evaluation", flat=True).first()
    furthest = sorted(sweep.trials, key=lambda trial: -len(trial.scores))[:_COLOURS]
    paths = [path for path in SEARCHABLE if path in (sweep.search or {})]
    headline, stop, details = sweep.summary.partition(". ")
    return show(
        request,
        actor,
        "sweeps/page.html",
        row=row,
        sweep=sweep,
        headline=headline + stop,
        details=details,
        verdict=verdict and Evaluated.model_validate(verdict),
        settings=[(path, _title(path)) for path in paths],
        shares=[row.REDUCTION**left for left in reversed(range(sweep.rounds))],
        trials=[_table_row(trial, paths, sweep.rounds, trial in furthest) for trial in sweep.trials],
        scored=next((trial.scores[0] for trial in sweep.trials if trial.scores), None),
        effects=[(_title(effect.setting), effect) for effect in sweep.effects],
        any_is_clear=any(effect.is_clear for effect in sweep.effects),
        gpu_seconds=3600 * sweep.gpu_hours,
    )


def _title(path: str) -> str:
    return SEARCHABLE[path].title or path.partition(".")[2].replace("_", " ").capitalize()


def _table_row(trial: SweepTrial, paths: list[str], rounds: int, is_drawn: bool) -> dict[str, Any]:
    by_round = {score.round: score for score in trial.scores}
    return {
        "trial": trial,
        "tone": (trial.number - 1) % _COLOURS,
        "is_drawn": is_drawn,
        "values": [(_title(path), value_text(trial.settings.get(path))) for path in paths],
        "scores": [by_round.get(round) for round in range(1, rounds + 1)],
        "points": [{"x": score.step, "y": score.value} for score in trial.scores],
    }


@require_POST
@member_page
def start(request: HttpRequest, actor: Membership, id: str) -> HttpResponse:
    job = get_object_or_404(actor.team.jobs.only("team"), pk=id)
    try:
        return redirect("sweep", submit_sweep(actor, SweepSpec(job=job.id)).id)
    except TuneyardError as error:
        messages.error(request, f"No sweep was started. {error.message}")
        return redirect("job", job.id)
