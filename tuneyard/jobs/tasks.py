"""The server's Celery tasks. Only the task process imports this; others send by name."""

from tuneyard.jobs import retention, validation
from tuneyard.jobs.datasets import readings
from tuneyard.jobs.stores.base import StoreError
from tuneyard.platform.celery import app
from tuneyard.spec import tasks


@app.task(name=tasks.VALIDATE_DATASET)
def validate_dataset(dataset_id: str) -> None:
    readings.validate_dataset(dataset_id)


@app.task(name=tasks.VALIDATE_JOB)
def validate_job(job_id: str) -> None:
    validation.validate_job(job_id)


@app.task(name=tasks.TIDY, autoretry_for=(StoreError,), retry_backoff=10, max_retries=8)
def tidy(work_id: str) -> None:
    retention.tidy(work_id)
