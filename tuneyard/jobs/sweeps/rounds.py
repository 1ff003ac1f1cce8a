"""A sweep's steps: making its trials, choosing which go on after a round, and ending.

Each step is one transaction under the sweep's lock, and follows from the rows alone. So it may be asked for twice,
or die half-way.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from tuneyard.common.errors import ConflictError, FieldError, NotFoundError, UserError
from tuneyard.jobs.cleanup import deletion
from tuneyard.jobs.history import events
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Job, Sweep, Trial
from tuneyard.jobs.storage import sources
from tuneyard.jobs.submit import submission
from tuneyard.jobs.submit.start_from import pin_start
from tuneyard.jobs.sweeps import findings, space
from tuneyard.jobs.sweeps.submit import trial_name
from tuneyard.jobs.sweeps.trials import status_of
from tuneyard.jobs.webhooks import outbox
from tuneyard.platform import audit
from tuneyard.platform.auth import permissions
from tuneyard.platform.celery import send_to_server
from tuneyard.platform.models import Membership
from tuneyard.spec import tasks
from tuneyard.spec.combinations import supported_strategies
from tuneyard.spec.job import JobSpec

logger = logging.getLogger(__name__)

Status = Job.Status
RESEND_AFTER = timedelta(seconds=15)


def send_due(now: datetime) -> None:
    """Ask for the next step of each sweep that has no trial to wait for. Asking again covers a lost message."""
    trials = Trial.objects.filter(sweep=OuterRef("pk"))
    is_validated = Q(status=Sweep.Status.VALIDATING) & ~Exists(trials.filter(job__status=Status.VALIDATING))
    is_idle = ~Exists(trials.filter(job__status__in=[Status.VALIDATING, Status.QUEUED, Status.RUNNING]))
    is_unsent = Q(sent_at=None) | Q(sent_at__lt=now - RESEND_AFTER)
    due = Sweep.objects.filter(is_validated | is_idle, is_unsent, ended_at=None)
    with transaction.atomic():
        for id in due.select_for_update(skip_locked=True).values_list("pk", flat=True)[:100]:
            Sweep.objects.filter(pk=id).update(sent_at=now)
            send_to_server(tasks.ADVANCE_SWEEP, id)


def advance(sweep_id: str) -> None:
    # Before the lock, since importing Optuna takes a while.
    from tuneyard.jobs.sweeps import search  # noqa: F401

    try:
        with _locked(sweep_id) as (sweep, trials):
            if sweep.status == Sweep.Status.VALIDATING:
                _start(sweep, trials)
            elif sweep.status == Sweep.Status.RUNNING:
                _end_round(sweep, trials)
        return
    except NotFoundError:
        return  # Deleted since.
    except (OperationalError, InterfaceError):
        raise  # The database is away, and the scheduler will ask again.
    except UserError as error:
        why = error.message
    except Exception as error:
        logger.exception("A step of %s failed", sweep_id)
        why = f"The sweep failed with {type(error).__name__}, a fault in Tuneyard. The server's log has the trace."
    with _locked(sweep_id) as (sweep, trials):
        if not sweep.has_ended:
            _fail(sweep, trials, why)


def cancel(actor: Membership, sweep_id: str) -> None:
    with _locked(sweep_id) as (sweep, trials):
        permissions.require_may_cancel(actor, sweep)
        if sweep.status == Sweep.Status.CANCELLED:
            return
        if sweep.has_ended:
            raise ConflictError(f"You cannot cancel this sweep, whose status is {sweep.status}.")
        _end(sweep, trials, Sweep.Status.CANCELLED, "The sweep was cancelled.")
        audit.record(actor, "sweep.cancel", sweep)


@transaction.atomic
def delete(actor: Membership, sweep_id: str) -> None:
    """With its trials, but for the best one, which stays as an ordinary job."""
    if (sweep := Sweep.objects.select_for_update().filter(pk=sweep_id).first()) is None:
        return
    if not sweep.has_ended:
        raise ConflictError(f"The sweep has not ended: its status is {sweep.status}. Cancel it first.")
    others = Job.objects.filter(trial__sweep=sweep).exclude(status=Status.SUCCEEDED).order_by("pk")
    for job_id in others.values_list("pk", flat=True):
        deletion.delete_job(actor, job_id)
    audit.record(actor, "sweep.delete", sweep)
    sweep.delete()


@contextmanager
def _locked(sweep_id: str) -> Iterator[tuple[Sweep, list[Trial]]]:
    with transaction.atomic():
        if (sweep := Sweep.objects.select_for_update().filter(pk=sweep_id).first()) is None:
            raise NotFoundError("The sweep has just been deleted.")
        ids = list(sweep.trials.values_list("job", flat=True))
        list(Job.objects.select_for_update().filter(pk__in=ids).order_by("pk").only("pk"))
        yield sweep, list(sweep.trials.select_related("job"))


def _start(sweep: Sweep, trials: list[Trial]) -> None:
    [first] = trials
    assert first.job is not None, "A trial cannot be deleted before its sweep has ended"
    job = first.job
    if job.status == Status.VALIDATING:
        return
    if job.total_steps is None:
        raise UserError(job.error["message"] if job.error else "Its first trial was cancelled before it started.")
    if sources.has_lost_starting_weights(job):
        _find_start_again(job)
    search = space.SEARCH.validate_python(sweep.search) if sweep.search else space.default_search(job)
    space.require_searchable(search, job.spec, job)
    first.settings = space.values_in(job.spec, search)
    first.save(update_fields=["settings"])
    others = _other_specs(job, search, sweep.trial_count - 1)
    if not others:
        raise UserError("The search holds no settings but the job's own. Add other values to it.")
    for number, spec in enumerate(others, 2):
        spec.name = trial_name(sweep, number)
        made = submission.submit_variant(job, spec, sweep.encrypted_tracker_keys)
        Trial.objects.create(sweep=sweep, job=made, number=number, settings=space.values_in(spec, search))
    sweep.search = space.SEARCH.dump_python(search, mode="json")
    sweep.status, sweep.encrypted_tracker_keys, sweep.sent_at = Sweep.Status.RUNNING, {}, None
    sweep.save()


def _find_start_again(job: Job) -> None:
    """Unsaved, for the other trials to copy. A first trial that has ended no longer keeps its starting weights."""
    assert job.spec.start_from is not None
    try:
        start = sources.find_source(job.team, job.spec.start_from, "start_from")
    except FieldError:
        cause = f"The weights that the trials were to start from, {job.spec.start_from}, have been deleted."
        raise UserError(f"{cause} Start a sweep with another start_from.") from None
    pin_start(job, start)


def _other_specs(job: Job, search: space.Search, count: int) -> list[JobSpec]:
    from tuneyard.jobs.sweeps.search import proposals

    own, specs = job.spec, list[JobSpec]()
    seen: list[dict[str, Any]] = [space.values_in(own, search)]
    for settings in proposals(search, own.training.seed):
        spec = space.applied(own, settings)
        values = space.values_in(spec, search)
        # Values that each work may not work together.
        if values not in seen and supported_strategies(spec, job.all_gpus, job.gpu_type.is_cpu):
            seen.append(values)
            specs.append(spec)
        if len(specs) == count:
            break
    return specs


def _end_round(sweep: Sweep, trials: list[Trial]) -> None:
    from tuneyard.jobs.sweeps.search import go_on

    if any(status_of(trial) in ("queued", "running", "paused") for trial in trials):
        return
    if best := findings.best_of(trials):
        _end(sweep, trials, Sweep.Status.SUCCEEDED, findings.conclusion(sweep, trials, best))
    elif waiting := [trial for trial in trials if trial.is_waiting]:
        # Where all that went on have failed, this is an earlier round, and its next best get their turn.
        furthest = max(trial.round for trial in waiting)
        ranked = findings.ranked([trial for trial in waiting if trial.round == furthest], furthest)
        kept = [trial for trial, goes_on in zip(ranked, go_on(len(ranked)), strict=True) if goes_on]
        for trial in kept[:1] if furthest + 1 == sweep.rounds else kept:
            _promote(trial)
        sweep.sent_at = None
        sweep.save(update_fields=["sent_at"])
    else:
        causes = (trial.job.error["message"] for trial in trials if trial.job and trial.job.error)
        _fail(sweep, trials, f"Every trial failed or was cancelled. {next(causes, '')}".strip())


def _promote(trial: Trial) -> None:
    assert trial.job_id is not None
    events.log(trial.job_id, f"This trial is among the best of round {trial.round}, and goes on.")
    trial.round += 1
    trial.save(update_fields=["round"])
    states.move(trial.job_id, Status.QUEUED, only_from=Status.PAUSED)


def _fail(sweep: Sweep, trials: list[Trial], why: str) -> None:
    _end(sweep, trials, Sweep.Status.FAILED, why)
    # Webhooks hear of one job for each sweep: the best trial, or this one.
    if failed := next((trial.job for trial in trials if trial.final_status == "failed"), None):
        outbox.announce(failed.id, even_of_a_trial=True)


def _end(sweep: Sweep, trials: list[Trial], status: Sweep.Status, conclusion: str) -> None:
    for trial in trials:
        trial.final_status = status_of(trial)
        if trial.job and not trial.job.has_ended:
            is_beaten = trial.is_waiting and (status == Sweep.Status.SUCCEEDED or findings.is_out(trial, trials))
            trial.final_status = "stopped" if is_beaten else "cancelled"
            why = f"others did better in round {trial.round}" if is_beaten else "its sweep has ended"
            events.log(trial.job.id, f"This trial is stopped, since {why}.")
            states.cancel(trial.job.id)
    Trial.objects.bulk_update(trials, ["final_status"])
    sweep.status, sweep.conclusion, sweep.ended_at = status, events.storable(conclusion), timezone.now()
    sweep.encrypted_tracker_keys = {}
    sweep.save()
