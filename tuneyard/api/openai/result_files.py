"""A job's result file: its metrics as CSV, written from its events whenever it is asked for."""

from collections.abc import Iterator
from tempfile import TemporaryFile

from django.core.cache import cache
from django.db.models import QuerySet

from tuneyard.api.openai.base import seconds
from tuneyard.api.openai.job_metrics import renamed, scores_by_step
from tuneyard.common.schema import Json
from tuneyard.jobs.history import events
from tuneyard.jobs.kinds.job import KIND as JOBS
from tuneyard.jobs.models import Job
from tuneyard.platform.models import Team
from tuneyard.platform.web.streaming import file_chunks

PURPOSE, NAME = "fine-tune-results", "step_metrics.csv"

_PREFIX = "results_"
_COLUMNS = ["step", "train_loss", "train_accuracy", "valid_loss", "valid_mean_token_accuracy"]
_MORE_COLUMNS = {"accuracy": ["valid_accuracy"], "reward": ["train_reward", "valid_reward"]}


def id_of(job: Job) -> str:
    return _PREFIX + job.id


def is_one(file_id: str) -> bool:
    return file_id.startswith(_PREFIX)


def job_id(file_id: str) -> str:
    return file_id.removeprefix(_PREFIX)


def jobs_with_one(team: Team) -> QuerySet[Job]:
    return JOBS.rows().filter(team=team, status=Job.Status.SUCCEEDED)


def file_object(job: Job) -> Json:
    return {
        "id": id_of(job),
        "object": "file",
        "bytes": _size(job),
        "created_at": seconds(job.ended_at or job.created_at),
        "expires_at": None,
        "filename": NAME,
        "purpose": PURPOSE,
        "status": "processed",
        "status_details": None,
    }


def content(job: Job) -> tuple[int, Iterator[bytes]]:
    """With its size. Through a file, so that a slow reader holds no database connection."""
    file = TemporaryFile()  # noqa: SIM115
    file.writelines(_lines(job))
    return file.tell(), file_chunks(file)


def _size(job: Job) -> int | None:
    return cache.get_or_set(f"result-file-size:{job.id}", lambda: sum(map(len, _lines(job))))


def _lines(job: Job) -> Iterator[bytes]:
    """Every cell is a number or empty, so none needs quotes."""
    columns, scores = _COLUMNS + _MORE_COLUMNS.get(job.spec.method_info.metric, []), scores_by_step(events.scores(job))
    yield f"{','.join(columns)}\n".encode()
    for metrics in events.every_step(job):
        row = renamed(metrics) | scores.get(metrics["step"], {})
        yield f"{','.join(str(row.get(column, '')) for column in columns)}\n".encode()
