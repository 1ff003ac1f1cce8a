"""The server's Celery tasks. Only the task process imports this; others send by name."""

from django.utils import timezone

from tuneyard.jobs.cleanup import periodic, retention, trash
from tuneyard.jobs.datasets.validation import validate_dataset
from tuneyard.jobs.generations.validation import validate_generation
from tuneyard.jobs.storage.stores.base import StoreError
from tuneyard.jobs.submit import validation
from tuneyard.jobs.sweeps import rounds
from tuneyard.platform.celery import app
from tuneyard.spec import tasks

app.task(name=tasks.VALIDATE_DATASET)(validate_dataset)
app.task(name=tasks.VALIDATE_JOB)(validation.validate_job)
app.task(name=tasks.ADVANCE_SWEEP)(rounds.advance)
app.task(name=tasks.VALIDATE_GENERATION)(validate_generation)
app.task(name=tasks.TIDY, autoretry_for=(StoreError,), retry_backoff=10, max_retries=8)(retention.tidy)


@app.task(name=tasks.PURGE)
def purge(folder_id: str) -> None:
    trash.purge(folder_id, timezone.now())


@app.task(name=tasks.CLEAN_UP)
def clean_up(_: str) -> None:
    periodic.clean_up(timezone.now())
