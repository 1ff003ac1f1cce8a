"""A fine-tuning job's checkpoints, newest first. Its result counts as the checkpoint of its step."""

from django.http import HttpResponse
from rest_framework.request import Request

from tuneyard.api.openai.base import Cursor, no_such_cursor, page_of, seconds
from tuneyard.api.openai.job_metrics import of_verdict, renamed, scores_by_step
from tuneyard.api.openai.jobs import JobView
from tuneyard.common.schema import Json
from tuneyard.jobs.chat.names import tuned_name
from tuneyard.jobs.history import events
from tuneyard.jobs.models import Job
from tuneyard.jobs.storage import checkpoints
from tuneyard.jobs.storage.sources import Source

_CHECKPOINTS_PER_PAGE = 10


class Checkpoints(JobView):
    def get(self, request: Request, id: str) -> HttpResponse:
        stored, cursor = _stored(self.find(id)), self.query(Cursor)
        if cursor.after:
            ids = [source.checkpoint.id for source in stored]
            if cursor.after not in ids:
                raise no_such_cursor(cursor.after)
            stored = stored[ids.index(cursor.after) + 1 :]
        return page_of(stored, cursor.limit or _CHECKPOINTS_PER_PAGE, _checkpoint_object)


def _stored(job: Job) -> list[Source]:
    newest = [Source(job, checkpoint) for checkpoint in checkpoints.newest_first(job)]
    if (result := checkpoints.result_of(job)) is None:
        return newest
    final = Source(job, result)
    return [final, *(source for source in newest if source.step != final.step)]


def _checkpoint_object(source: Source) -> Json:
    job, step = source.job, source.step
    metrics = {"step": step} | scores_by_step(events.scores(job).filter(step=step)).get(step, {})
    if logged := events.steps(job).filter(step__lte=step).last():
        metrics |= {name: value for name, value in renamed(logged.data["metrics"]).items() if name.startswith("train_")}
    if verdict := source.evaluation:
        metrics |= of_verdict(verdict.model_dump())
    return {
        "id": source.checkpoint.id,
        "object": "fine_tuning.job.checkpoint",
        "created_at": seconds(source.checkpoint.created_at),
        "fine_tuning_job_id": job.id,
        "fine_tuned_model_checkpoint": tuned_name(job, source.checkpoint),
        "step_number": step,
        "metrics": metrics,
    }
