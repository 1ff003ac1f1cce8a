"""The server task that validates a dataset. Where its file is yet to be made or imported, that comes first."""

from django.db import transaction

from tuneyard.jobs.batches.outputs import write_output
from tuneyard.jobs.cleanup import retention
from tuneyard.jobs.datasets import imports, readings
from tuneyard.jobs.distillation.making import make
from tuneyard.jobs.history.events import storable
from tuneyard.jobs.models import Dataset, Generation, Job, Reading
from tuneyard.jobs.validation_queue.claims import Claim, Progress, run_claimed, within
from tuneyard.jobs.validation_queue.fair_share import validating
from tuneyard.platform.celery import send_to_server
from tuneyard.spec import tasks


def validate_dataset(dataset_id: str) -> None:
    # The batch sends this message again when it is over.
    if (work := Generation.objects.filter(outputs=dataset_id).first()) and not work.is_over:
        validating(Dataset).filter(pk=dataset_id).update(in_line_since=None)
    else:
        run_claimed(Dataset, dataset_id, _validate, lambda claim, code, message: _conclude(claim, None, message))


def _validate(claim: Claim) -> None:
    if (dataset := claim.row.first()) is None:
        return
    progress: Progress = claim.progress
    if dataset.size is None and dataset.url:
        imports.fetch(claim, dataset, within(progress, 0, 0.4))
        progress = within(progress, 0.4, 1)
    elif dataset.purpose == Dataset.Purpose.BATCH_OUTPUT:
        write_output(claim, dataset)
    elif dataset.size is None and hasattr(dataset, "distillation") and not make(claim, dataset.distillation):
        return
    if dataset.made_by_id:
        retention.request_tidying(dataset.made_by_id)
    if dataset.purpose == Dataset.Purpose.ROWS:
        known = readings.find_reading(dataset, dataset.options)
        _conclude(claim, known or readings.read(dataset, dataset.options, progress))


@transaction.atomic
def _conclude(claim: Claim, reading: Reading | None, failure: str = "") -> None:
    if (dataset := claim.row.select_for_update().first()) is None:
        return
    usable = reading is not None and readings.is_usable(reading.report, dataset.skip_bad_rows)
    status = Dataset.Status.READY if usable else Dataset.Status.INVALID
    claim.row.update(status=status, reading=reading, failure=storable(failure), validation_progress=1, encrypted_url="")
    waiting = Job.objects.filter(status=Job.Status.VALIDATING, inputs__dataset=dataset)
    for job_id in waiting.values_list("pk", flat=True):
        send_to_server(tasks.VALIDATE_JOB, job_id)
    for work_id in dataset.generations.filter(status=Job.Status.VALIDATING).values_list("pk", flat=True):
        send_to_server(tasks.VALIDATE_GENERATION, work_id)
