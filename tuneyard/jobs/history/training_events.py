"""What the events of training do to a job's progress and history. Everything here runs under the job's lock."""

from typing import Any

from tuneyard.jobs.history import events, machine_samples, predictions, series
from tuneyard.jobs.models import Event, Job
from tuneyard.platform.batching import update_rows
from tuneyard.spec import events as reported

# The weight of the newest step in the running mean behind "time left".
_PACE_SMOOTHING = 0.2
# Machine samples have a table of their own. The other two count only when the supervisor commits or finishes.
_NOT_IN_HISTORY = (reported.Machine, reported.CheckpointSaved, reported.Ended)


def apply(received: dict[Job, list[reported.Event]]) -> None:
    """Store the events of many jobs in a few statements. The jobs must have been read under their locks."""
    changes: dict[str, dict[str, Any]] = {}
    rows: list[Event] = []
    samples: dict[str, list[reported.Event]] = {}
    steps_before = {job: job.step for job in received}
    for job, sent in received.items():
        before = _progress(job)
        its_rows = _digest(job, sent)
        events.number(job.id, its_rows, after=job.last_event)
        job.last_event += len(its_rows)
        changed = {name: value for name, value in _progress(job).items() if value != before[name]}
        changes[job.id] = {"last_event": job.last_event, **changed}
        rows += its_rows
        if its_samples := [event for event in sent if isinstance(event.body, reported.Machine)]:
            samples[job.id] = its_samples
    update_rows(Job, changes)
    Event.objects.bulk_create(rows)
    machine_samples.record(samples)
    for job, step in steps_before.items():
        if series.is_due(step, job.step):
            series.summarise(job, job.step)


def _digest(job: Job, received: list[reported.Event]) -> list[Event]:
    """Changes `job` in memory, and returns what is to be added to its history."""
    rows: list[Event] = []
    for event in received:
        if isinstance(event.body, _NOT_IN_HISTORY):
            continue
        body, row = event.body, events.from_report(event)
        match body:
            case reported.Phase():
                job.phase = body.phase
            case reported.Plan():
                job.step, job.total_steps = body.first_step - 1, body.total_steps
                rows = [kept for kept in rows if kept.step is None or kept.step < body.first_step]
                _forget_from(job, body.first_step)
            case reported.Step():
                if body.step <= job.step:
                    # A repeated step replaces the stored one, and every step after it.
                    rows = [kept for kept in rows if kept.type != "step" or kept.data["step"] < body.step]
                    series.forget_from(job, body.step)
                _note_step(job, body.step, row.data["metrics"])
                row.step, row.data["seconds_per_step"] = body.step, job.seconds_per_step
            case reported.Scored():
                # The base model's score, and that of the checkpoint's own step, may come again after a resume.
                rows = [kept for kept in rows if (kept.type, kept.step) != ("score", body.step)]
                events.scores(job).filter(step=body.step).delete()
                row.step = body.step
            case reported.RoundScored():
                _note_round(job, body.round, events.storable(body.model_dump()))
                continue
            case reported.Evaluated():
                job.evaluation = row.data
            case reported.EarlyStop():
                job.early_stop_reason = row.data["reason"]
            case reported.TrackerStarted() if url := events.safe_link(body.url):
                job.tracker_urls = job.tracker_urls | {body.tracker: url}
            case reported.Rollouts():
                job.rollouts.update_or_create(step=body.step, defaults={"groups": row.data["groups"]})
                continue
            case reported.Predictions():
                predictions.store(job, row.data["rows"])
                continue
        rows.append(row)
    return rows


def _progress(job: Job) -> dict[str, Any]:
    return {name: getattr(job, name) for name in Job.PROGRESS}


def _forget_from(job: Job, step: int) -> None:
    """The steps after the checkpoint are about to be run again, and a chart shows each step once."""
    series.forget_from(job, step)
    events.scores(job).filter(step__gte=step).delete()
    job.rollouts.filter(step__gte=step).delete()
    job.predictions.all().delete()
    events.besides_steps(job).filter(type__in=["evaluation", "early_stop"]).delete()
    job.evaluation, job.early_stop_reason = None, ""


def _note_round(job: Job, round: int, score: dict[str, Any]) -> None:
    """An attempt that follows a lost one may score the same round again."""
    if (trial := job.as_trial) and trial.round == round:
        trial.stored_scores = [*(kept for kept in trial.stored_scores if kept["round"] != round), score]
        trial.save(update_fields=["stored_scores"])


def _note_step(job: Job, step: int, metrics: dict[str, Any]) -> None:
    job.step, job.latest_metrics = step, metrics
    if seconds := metrics.get("seconds"):
        pace = job.seconds_per_step or seconds
        job.seconds_per_step = pace + _PACE_SMOOTHING * (seconds - pace)
