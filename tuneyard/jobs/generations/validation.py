"""The server task that makes a generation's prompts."""

from tuneyard.jobs.batches import validation as batches
from tuneyard.jobs.distillation import prompts
from tuneyard.jobs.evaluations import validation as evaluations
from tuneyard.jobs.models import Dataset, Generation
from tuneyard.jobs.submit.validation import fail_validation
from tuneyard.jobs.validation_queue.claims import Claim, run_claimed
from tuneyard.jobs.validation_queue.fair_share import validating


def validate_generation(work_id: str) -> None:
    # Checked before claiming: a dataset sends this message again when it is done, and must not find the work held.
    unclaimed = validating(Generation).filter(pk=work_id, claim="")
    if waiting := unclaimed.filter(dataset__status=Dataset.Status.VALIDATING).first():
        unclaimed.update(waiting_reason=f"Waiting for {waiting.dataset_name} to be read.", in_line_since=None)
    else:
        run_claimed(Generation, work_id, _validate, fail_validation)


def _validate(claim: Claim) -> None:
    if (work := claim.row.first()) is None:
        return
    if work.is_evaluation:
        evaluations.validate(claim, work)
    else:
        batches.validate(
            claim, work, batches.from_input_file if work.purpose == work.Purpose.BATCH else prompts.of_batch
        )
