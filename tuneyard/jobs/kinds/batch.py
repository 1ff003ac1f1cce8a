"""A batch: a generation whose replies the server turns into a file, or into a teacher's dataset."""

from typing import Any

from tuneyard.jobs.batches import outputs
from tuneyard.jobs.generations.inputs import INPUTS
from tuneyard.jobs.kinds.generation import GenerationKind
from tuneyard.jobs.lifecycle import states
from tuneyard.jobs.models import Dataset, Generation
from tuneyard.jobs.validation_queue.claims import request_validation
from tuneyard.spec.generation import BatchTask


class BatchKind(GenerationKind):
    def task(self, work: Generation, inputs: str, settings: dict[str, Any]) -> BatchTask:
        return BatchTask(**settings)

    def on_success(self, work: Generation) -> None:
        states.move(work.id, Generation.Status.SUCCEEDED)

    def forget_surplus(self, work: Generation) -> None:
        """Its replies were paid for, so they are kept until they are in a file, even if it was cancelled."""
        if not work.is_over:
            return
        wants_output = work.purpose == Generation.Purpose.BATCH and not work.outcome.output_file_id
        if wants_output and work.checkpoints.exclude(kind=INPUTS).exists():
            outputs.begin_output(work)
        elif unwritten := work.outputs.filter(size=None).first():
            if not unwritten.claim:
                request_validation(Dataset, unwritten.id)
        else:
            super().forget_surplus(work)


KIND = BatchKind()
