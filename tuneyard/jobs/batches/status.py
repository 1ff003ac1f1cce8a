"""How far a batch has come, in OpenAI's words."""

from tuneyard.jobs.generations.inputs import INPUTS
from tuneyard.jobs.models import Generation
from tuneyard.spec.batch import BatchOutcome, LineError

Status = Generation.Status
_ENDED = {Status.SUCCEEDED: "completed", Status.FAILED: "failed", Status.CANCELLED: "cancelled"}


def standing(work: Generation) -> tuple[str, BatchOutcome]:
    """It has ended only once its files are there."""
    # Read before the outcome, which is written before the files are deleted.
    has_files = work.has_ended and not work.outcome.is_written and work.checkpoints.filter(kind=INPUTS).exists()
    if work.has_ended and not (has_files or work.outcome.is_written):
        work.refresh_from_db(fields=["findings"])
    outcome = work.outcome
    if not outcome.is_written:
        outcome.output_file_id = None
        outcome.completed = int(work.progress * (outcome.total - outcome.failed)) * (has_files or not work.has_ended)
    if not work.has_ended:
        return "validating" if work.status == Status.VALIDATING else "in_progress", outcome
    if work.error and not outcome.errors:
        outcome.errors = [LineError(code=work.error["code"], message=work.error["message"])]
    if not has_files:
        return _ENDED[Status(work.status)], outcome
    if file := work.outputs.exclude(failure="").first():
        fix = f"The replies are kept. To write them again, POST /api/v1/datasets/{file.id}/resume."
        outcome.errors.append(LineError(code="output_failed", message=f"{file.failure} {fix}"))
        return "failed", outcome
    return "cancelling" if work.status == Status.CANCELLED else "finalizing", outcome
