"""Starting a sweep. It begins with one trial, whose validation settles what the others start from."""

from django.db import transaction

from tuneyard.common.errors import FieldError, UserError
from tuneyard.jobs.models import Job, Sweep, Trial
from tuneyard.jobs.storage.sources import require_model
from tuneyard.jobs.submit import drafts, idempotency, submission, trackers
from tuneyard.jobs.sweeps import space
from tuneyard.jobs.sweeps.trials import TOO_FEW_ROWS
from tuneyard.platform import audit
from tuneyard.platform.models import Membership
from tuneyard.spec.job import JobSpec
from tuneyard.spec.sweep import SweepSpec


def submit_sweep(actor: Membership, asked: SweepSpec, idempotency_key: str = "") -> Sweep:
    def start(request_sha256: str) -> Sweep:
        sweep = Sweep(team=actor.team, created_by=actor.user, trial_count=asked.trials)
        sweep.idempotency_key, sweep.request_sha256 = idempotency_key, request_sha256
        sweep.search = asked.search and space.SEARCH.dump_python(asked.search, mode="json")
        if isinstance(asked.job, str):
            sweep.from_job = _find_job(actor, asked.job)
            spec, extras = _copy_of(sweep.from_job, actor)
        else:
            spec, extras = asked.job, submission.Extras()
        space.require_rows_to_choose_on(spec)
        draft = submission.prepare(actor, spec, extras, like=sweep.from_job)
        if asked.search:
            _check(actor, asked.search, spec, draft.job, sweep.from_job)
        sweep.name, sweep.encrypted_tracker_keys = draft.job.name, draft.job.encrypted_tracker_keys
        draft.job.name = draft.job.stored_spec["name"] = trial_name(sweep, 1)
        with transaction.atomic():
            sweep.save()
            submission.save(draft, extras)
            Trial.objects.create(sweep=sweep, job=draft.job, number=1)
        audit.record(actor, "sweep.submit", sweep)
        return sweep

    return idempotency.once(actor.team.sweeps.all(), idempotency_key, asked, start)


def trial_name(sweep: Sweep, number: int) -> str:
    return f"{sweep.name[:180]}, trial {number}"


def why_not_from(job: Job) -> str | None:
    """Why no sweep can start from a job, as far as its row tells."""
    if job.method == Job.INTERACTIVE:
        return "This is a run of the training API, whose settings are in its own script. Name a job."
    if job.preflight and not job.preflight["evaluation_rows"] and job.spec.evaluation.fraction != 0:
        return TOO_FEW_ROWS
    return None


def _find_job(actor: Membership, id: str) -> Job:
    if (job := actor.team.jobs.filter(pk=id).first()) is None:
        raise FieldError("job", f"Your team has no job with the id '{id}'. Give a job's id, or a job's settings.")
    if why := why_not_from(job):
        raise FieldError("job", why)
    require_model(job, actor.user, "job")
    return job


def _copy_of(job: Job, actor: Membership) -> tuple[JobSpec, submission.Extras]:
    """A key that came with the job is its submitter's, so trackers use the key that this user has saved."""
    spec, extras = JobSpec.model_validate(job.stored_spec), submission.Extras(auto_settings=job.auto_settings)
    if trial := job.as_trial:
        spec.name = trial.sweep.name
    for name, tracker in trackers.TRACKERS.items():
        if getattr(spec.tracking, name) and not trackers.saved_key(actor.user, spec, name):
            setattr(spec.tracking, name, None)
            extras.warnings.append(f"The trials are not logged to {tracker.label}. Save its key on your account page.")
    return spec, extras


def _check(actor: Membership, search: space.Search, given: JobSpec, job: Job, like: Job | None) -> None:
    method = job.spec.method or job.spec.implied_method
    spec = drafts.with_defaults(job, method) if method else job.spec
    space.require_searchable(search, spec, job)
    # Only the model knows its layers.
    for layers in search.get(path := "tuning.target_modules") or []:
        try:
            drafts.draft_job(actor, space.applied(given, {path: layers}), like=like)
        except UserError as error:
            raise FieldError(f"search.{path}", f"search.{path}: {error.message}") from error
