"""A sweep as the API and the pages show it."""

from django.db.models import Prefetch, QuerySet, Sum

from tuneyard.jobs.models import Attempt, Charge, Sweep, Trial
from tuneyard.jobs.sweeps import findings
from tuneyard.jobs.sweeps.effects import effects_of
from tuneyard.jobs.sweeps.trials import status_of
from tuneyard.platform.models import Team
from tuneyard.spec import sweep as api
from tuneyard.spec.api import WorkError


def sweeps_of(team: Team) -> QuerySet[Sweep]:
    """With what `describe` and `summary` read."""
    trials = Trial.objects.select_related("job").defer("job__stored_spec", "job__preflight", "job__evaluation")
    return team.sweeps.select_related("created_by").prefetch_related(Prefetch("trials", trials))


def describe(sweeps: list[Sweep]) -> list[api.Sweep]:
    attempts = Attempt.objects.filter(job__trial__sweep__in=sweeps)
    owners = dict(attempts.values_list("pk", "job__trial__sweep"))
    hours = dict.fromkeys((sweep.id for sweep in sweeps), 0.0)
    charges = Charge.objects.filter(attempt_id__in=attempts.values("pk")).values_list("attempt_id")
    for attempt_id, total in charges.annotate(total=Sum("gpu_hours")):
        if attempt_id in owners:
            hours[owners[attempt_id]] += total
    return [_describe(sweep, hours[sweep.id]) for sweep in sweeps]


def _describe(sweep: Sweep, gpu_hours: float) -> api.Sweep:
    trials = list(sweep.trials.all())
    best, round = findings.best_of(trials), _round(trials)
    return api.Sweep(
        id=sweep.id,
        name=sweep.name,
        status=sweep.status,
        summary=summary(sweep),
        from_job=sweep.from_job_id,
        best_job=best.job_id if best else None,
        search=sweep.search,
        metric=next((trial.scores[0].metric for trial in trials if trial.stored_scores), None),
        round=round,
        rounds=sweep.rounds,
        trials=[_trial(trial, trials) for trial in trials],
        effects=effects_of(trials) if any(trial.round > 1 for trial in trials) else [],
        gpu_hours=gpu_hours,
        error=WorkError(code="sweep_failed", message=sweep.conclusion) if sweep.status == "failed" else None,
        created_at=sweep.created_at,
        ended_at=sweep.ended_at,
    )


def _trial(trial: Trial, trials: list[Trial]) -> api.SweepTrial:
    job, scores, status = trial.job, trial.scores, status_of(trial)
    return api.SweepTrial(
        number=trial.number,
        job=trial.job_id,
        status="stopped" if status == "waiting" and findings.is_out(trial, trials) else status,
        settings=trial.settings,
        score=scores[-1].value if scores else None,
        scores=scores,
        step=job.step if job else max((score.step for score in scores), default=0),
        total_steps=job.total_steps if job else None,
        error=job.error if job else None,
    )


def _round(trials: list[Trial]) -> int:
    going = [trial for trial in trials if status_of(trial) not in ("failed", "cancelled")]
    return max(trial.round for trial in going or trials)


def summary(sweep: Sweep) -> str:
    if sweep.has_ended:
        return sweep.conclusion
    if sweep.status == Sweep.Status.VALIDATING:
        return "Checking the data."
    trials = list(sweep.trials.all())
    round = _round(trials)
    entered = [trial for trial in trials if trial.round == round and status_of(trial) not in ("failed", "cancelled")]
    if round == sweep.rounds and entered:
        words = f"trial {entered[0].number} did best, and is trained to its end"
    else:
        words = f"{sum(trial.is_waiting for trial in entered)} of {len(entered)} trials are scored"
    paused = next((trial for trial in trials if status_of(trial) == "paused"), None)
    held_up = f" Trial {paused.number} is paused: resume or cancel its job for the sweep to go on." if paused else ""
    return f"Round {round} of {sweep.rounds}: {words}.{held_up}"
